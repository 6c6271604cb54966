"""What the backing tier asks of the place that keeps its segments."""

from collections.abc import Iterator
from pathlib import Path
from typing import Protocol
from urllib.parse import unquote, urlsplit

from kvstore.store.backing.shared_folder import SharedFolder
from kvstore.store.views import Views

# Segments of every format go here, so that shards of different releases share one store.
_FOLDER = "kvstore-format-1"
# The error does not quote the URL, which may have credentials in any place.
_FORMS = "--backing must be like file:///mnt/kv or s3://bucket/prefix"


class ObjectStore(Protocol):
    """The shared folder or bucket in which `BackingTier` keeps segments, used by many threads.

    Every failure is an OSError. FileNotFoundError means that the segment is not there, and
    PermissionError that the store answers but refuses us.
    """

    # Whether `names` is sorted, so that a listing can go on after a failure.
    lists_in_order: bool

    def now_ms(self) -> float:
        """Returns the time by the store's own clock."""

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
    try:
        parts = urlsplit(url.strip())
    except ValueError:
        raise ValueError(_FORMS) from None
    folder = f"tenant-{tenant}/{_FOLDER}" if tenant else _FOLDER
    if "@" in parts.netloc or (parts.scheme == "s3" and "@" in url and _may_have_secret(url)):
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
    raise ValueError(_FORMS)


def _may_have_secret(url: str) -> bool:
    """A secret key may have slashes, which end the host's part of a URL before the @."""
    return ":" in url.partition(":")[2].rpartition("@")[0]
