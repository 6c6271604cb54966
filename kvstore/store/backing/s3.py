"""Segments as objects of an S3 bucket. Endpoint and credentials come as for any AWS tool."""

import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException
from typing import Any, cast

import boto3
from botocore.config import Config
from botocore.exceptions import (
    BotoCoreError,
    ClientError,
    NoCredentialsError,
    ParamValidationError,
)
from botocore.parsers import ResponseParserError

from kvstore.store import views as v
from kvstore.store.views import Views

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

    def __init__(self, bucket: str, prefix: str) -> None:
        self._bucket = bucket
        self._prefix = prefix
        logging.getLogger("botocore").setLevel(logging.WARNING)
        with _as_os_errors():
            self._client = boto3.Session().client("s3", config=_CONFIG)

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
            # Through boto3 and urllib3, each byte would be copied twice more on its way.
            with cast(Any, reply["Body"]) as body:
                due_bytes = reply["ContentLength"] - sum(map(body._fp.readinto, views))
                if due_bytes:
                    raise OSError(f"the answer to a GET ended {due_bytes} bytes early")
                body.release_conn()

    def write(self, name: str, content: memoryview) -> None:
        with _as_os_errors():
            key, body = self._prefix + name, io.BytesIO(content)
            self._client.put_object(Bucket=self._bucket, Key=key, Body=body)

    def delete(self, name: str) -> None:
        with _as_os_errors(harmless="NoSuchKey"):
            self._client.delete_object(Bucket=self._bucket, Key=self._prefix + name)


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
    except (BotoCoreError, HTTPException) as error:
        raise OSError(str(error)) from None
    except (ResponseParserError, ArithmeticError, LookupError, RuntimeError, ValueError) as error:
        raise OSError(f"it does not answer as S3 does: {error!r:.200}") from None
