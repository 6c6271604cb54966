"""Segments as objects of an S3 bucket. Endpoint and credentials come as for any AWS tool."""

import io
import logging
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from email.utils import parsedate_to_datetime
from http.client import HTTPException
from itertools import repeat

import boto3
from botocore.config import Config
from botocore.exceptions import (
    BotoCoreError,
    ClientError,
    NoCredentialsError,
    ParamValidationError,
)
from botocore.parsers import ResponseParserError
from urllib3.exceptions import HTTPError

from kvstore.store import views as v
from kvstore.store.views import Views

_READ_BYTES = 256 << 10
_CONFIG = Config(
    connect_timeout=2,
    read_timeout=10,
    retries={"mode": "standard", "total_max_attempts": 2},
    max_pool_connections=64,
    tcp_keepalive=True,
    # Records have their own checksums, and many stores reject AWS's newer ones.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
    s3={"payload_signing_enabled": False},
)


class S3Bucket:
    """The `ObjectStore` for an s3:// URL. boto3's client is thread-safe, so it needs no lock."""

    lists_in_order = True

    def __init__(self, bucket: str, prefix: str) -> None:
        if bucket.endswith("--x-s3"):
            raise ValueError(
                "--backing cannot use an S3 Express bucket, which does not list its objects in "
                "order: use a general purpose bucket"
            )
        self._bucket = bucket
        self._prefix = prefix
        logging.getLogger("botocore").setLevel(logging.WARNING)
        with _as_os_errors():
            self._client = boto3.Session().client("s3", config=_CONFIG)

    def now_ms(self) -> float:
        with _as_os_errors():
            reply = self._client.list_objects_v2(
                Bucket=self._bucket, Prefix=self._prefix, MaxKeys=1
            )
            date = reply["ResponseMetadata"]["HTTPHeaders"].get("date")
            # The header leaves out the fraction of a second.
            return 1000 * (parsedate_to_datetime(date).timestamp() + 0.5 if date else time.time())

    def names(self, after: str) -> Iterator[tuple[str, int]]:
        with _as_os_errors():
            for page in self._client.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket, Prefix=self._prefix, StartAfter=self._prefix + (after or "0")
            ):
                for entry in page.get("Contents", []):
                    yield entry["Key"].removeprefix(self._prefix), entry["Size"]

    def read(self, name: str, offset: int, views: Views) -> None:
        span = f"bytes={offset}-{offset + v.length(views) - 1}"
        with _as_os_errors(harmless="InvalidRange"):
            reply = self._client.get_object(
                Bucket=self._bucket, Key=self._prefix + name, Range=span
            )
            with closing(body := reply["Body"]):
                # Small parts stay in the CPU's cache for their copy into the views.
                for part in v.split(views, repeat(_READ_BYTES)):
                    data = io.BytesIO(body.read(v.length(part)))
                    for view in part:
                        data.readinto(view)
                # This raises if the answer ended early, and frees the connection for reuse.
                body.read(1)

    def write(self, name: str, content: memoryview) -> None:
        with _as_os_errors():
            key, body = self._prefix + name, io.BytesIO(content)
            self._client.put_object(Bucket=self._bucket, Key=key, Body=body)

    def delete(self, name: str) -> None:
        bucket, key = self._bucket, self._prefix + name
        with _as_os_errors(harmless="NoSuchKey"):
            # A bucket with versioning only hides an object, and would keep its bytes.
            if not self._client.delete_object(Bucket=bucket, Key=key).get("DeleteMarker"):
                return
            kept = self._client.list_object_versions(Bucket=bucket, Prefix=key)
            for each in (*kept.get("Versions", ()), *kept.get("DeleteMarkers", ())):
                if each["Key"] == key:
                    self._client.delete_object(Bucket=bucket, Key=key, VersionId=each["VersionId"])


@contextmanager
def _as_os_errors(harmless: str = "") -> Iterator[None]:
    try:
        yield
    except ClientError as error:
        code = error.response.get("Error", {}).get("Code")
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        if code == "NoSuchKey" != harmless:
            raise FileNotFoundError(str(error)) from None
        if code != harmless:
            refused = code == "NoSuchBucket" or status in (401, 403)
            raise (PermissionError if refused else OSError)(str(error)) from None
    except (NoCredentialsError, ParamValidationError) as error:
        raise PermissionError(str(error)) from None
    except (BotoCoreError, HTTPException, HTTPError) as error:
        raise OSError(str(error)) from None
    except (ResponseParserError, ArithmeticError, LookupError, RuntimeError, ValueError) as error:
        raise OSError(f"it does not answer as S3 does: {error!r:.200}") from None
