"""What the backing tier asks of the place that keeps its segments."""

from collections.abc import Iterator
from pathlib import Path
from typing import Protocol
from urllib.parse import unquote, urlsplit

from kvstore.store.backing.shared_folder import SharedFolder
from kvstore.store.segment import FORMAT_NAME
from kvstore.store.views import Views


class ObjectStore(Protocol):
    """The shared folder or bucket in which `BackingTier` keeps segments, used by many threads.

    Every failure is an OSError. FileNotFoundError means that the segment is not there, and
    PermissionError that the store answers but refuses us.
    """

    def names(self, after: str) -> Iterator[tuple[str, int]]:
        """Yields the name and size of each object whose name sorts after `after`."""

    def read(self, name: str, offset: int, views: Views) -> None:
        """Fills the views from `offset` on. What lies past the object's end is left unfilled."""

    def write(self, name: str, content: memoryview) -> None:
        """Stores an object of whole pages. Other shards see all of it or none."""

    def delete(self, name: str) -> None:
        """Deletes an object. It is not an error if that is gone already."""


def open_store(url: str, tenant: str = "") -> ObjectStore:
    """Opens the tenant's own folder under the URL. Nothing outside that folder is touched."""
    parts = urlsplit(url.strip())
    folder = f"tenant-{tenant}/{FORMAT_NAME}" if tenant else FORMAT_NAME
    if "@" in parts.netloc:
        raise ValueError(
            "--backing takes no credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        )
    if parts.query or parts.fragment:
        raise ValueError(
            "--backing takes nothing after ? or #: its bounds are --backing-size and "
            "--backing-age, and an S3 endpoint goes in AWS_ENDPOINT_URL"
        )
    if parts.scheme == "file" and parts.netloc in ("", "localhost") and parts.path[:1] == "/":
        return SharedFolder(Path(unquote(parts.path), folder))
    if parts.scheme == "s3" and parts.netloc:
        from kvstore.store.backing.s3 import S3Bucket  # boto3 is slow to import

        return S3Bucket(parts.netloc, f"{parts.path.strip('/')}/{folder}/".lstrip("/"))
    raise ValueError(f"--backing must be like file:///mnt/kv or s3://bucket/prefix, not {url!r}")
