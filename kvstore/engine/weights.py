"""Names a model's or an adapter's weights by their content, wherever they are kept.

The processes of one host hash a folder once between them. On a local disk the digest holds until
a file changes or the host reboots. Other file systems may hide a change, so there a digest serves
only the engines that had already started when its hashing began.
"""

import json
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from kvstore.engine.digest_cache import locked_entry

_NOT_IDENTITY = ("_name_or_path", "transformers_version")
_HASH_THREADS = 8
_SPAN_BYTES = 256 << 20
_READ_BYTES = 4 << 20
_LOCAL_FILE_SYSTEMS = (b"ext4 ", b"xfs ", b"btrfs ")
_FINE_TICK_NS = 50_000_000
_COARSE_TICK_NS = 2_000_000_000
# Files that cannot change K and V. Any other might.
_IDLE_PREFIXES = (".", "license", "tokenizer", "special_tokens", "generation_config", "optimizer")
_IDLE_SUFFIXES = (".md", ".txt", ".jinja", ".log")


class WeightsChangedError(Exception):
    """The files may no longer be those that the engine loaded."""


class _FileVersion(NamedTuple):
    """What the kernel says of a file. A program can set `mtime_ns` back, but not `ctime_ns`."""

    device: int
    inode: int
    size_bytes: int
    mtime_ns: int
    ctime_ns: int


def loaded_fingerprint(path: Path, engine_started_ns: int) -> str:
    """The fingerprint of what an engine has loaded from `path` since it started."""
    digest = _shared_fingerprint(path, engine_started_ns)
    if changed_ns(path) >= engine_started_ns:
        raise WeightsChangedError(f"{path} changed after the engine started")
    return digest


def fingerprint(path: Path) -> str:
    """SHA-256 over every byte of a weights file or folder, and not over its own name."""
    return _shared_fingerprint(path, time.time_ns())


def changed_ns(path: Path) -> int:
    """When the weights at `path` last became others: by a write, a rename or a moved link."""
    files = [path, *_files(path).values()]
    links = [link for link in (*files, *path.absolute().parents) if link.is_symlink()]
    return max(status.st_ctime_ns for status in (*map(os.stat, files), *map(os.lstat, links)))


def cached_commit(repository: str, revision: str | None, file_name: str) -> str | None:
    """The commit at which this machine last fetched a Hugging Face repository's file."""
    from huggingface_hub import try_to_load_from_cache

    file = try_to_load_from_cache(repository, file_name, revision=revision)
    return Path(file).parent.name if isinstance(file, str) else None


def without_names(config: Any) -> Any:
    """A transformers config's dict, less what says only where it came from."""
    if not isinstance(config, dict):
        return config
    return {str(k): without_names(v) for k, v in config.items() if k not in _NOT_IDENTITY}


def _files(path: Path) -> dict[str, Path]:
    if path.is_file():
        return {"": path}
    names = {
        file.name
        for file in path.iterdir()
        if file.is_file()
        and not file.name.lower().startswith(_IDLE_PREFIXES)
        and not file.name.lower().endswith(_IDLE_SUFFIXES)
    }
    # Engines look in a subfolder only where an index sends them.
    for index in [name for name in names if name.endswith(".index.json")]:
        listed = json.loads((path / index).read_bytes()).get("weight_map", {}).values()
        names.update(name for name in set(listed) if (path / name).is_file())
    if not names:
        raise FileNotFoundError(f"there are no weights in {path}")
    return {name: path / name for name in sorted(names)}


def _shared_fingerprint(path: Path, caller_started_ns: int) -> str:
    """Takes the fingerprint that another process computed of the same files, or leaves its own."""
    files = _files(path)
    versions = _versions(files)
    with locked_entry(json.dumps([_SPAN_BYTES, versions]).encode()) as entry:
        # Two writes in one tick of the file system's clock leave the same ctime, so a digest
        # counts only if its hashing began after the tick of the last write.
        written_ns = max(version.ctime_ns for version in versions.values())
        if durable := all(map(_ctime_shows_every_write, files.values())):
            not_before_ns = written_ns + _FINE_TICK_NS
        else:
            not_before_ns = max(written_ns + _COARSE_TICK_NS, caller_started_ns)
        if (digest := entry.read(not_before_ns)) and _versions(_files(path)) == versions:
            return digest

        began_ns = time.time_ns()
        flushed = not durable or all(map(_flush, files.values()))
        digest, versions_read = _hash_files(_files(path), entry.report_progress)
        if flushed and versions_read == set(versions.items()):
            entry.write(digest, began_ns)
        return digest


def _hash_files(
    files: dict[str, Path], report_progress: Callable[[], None]
) -> tuple[str, set[tuple[str, _FileVersion]]]:
    """The fingerprint, and every version of each file that was seen while it was computed."""
    versions = _versions(files)
    versions_read = set(versions.items())

    def hash_span(span: tuple[str, int]) -> str:
        name, start = span
        digest = sha256()
        with files[name].open("rb") as stream:
            stream.seek(start)
            for _ in range(_SPAN_BYTES // _READ_BYTES):
                digest.update(stream.read(_READ_BYTES))
                report_progress()
            versions_read.add((name, _version(stream)))
        return digest.hexdigest()

    spans = [
        (name, start)
        for name, version in versions.items()
        for start in range(0, version.size_bytes, _SPAN_BYTES)
    ]
    with ThreadPoolExecutor(_HASH_THREADS) as threads:
        digests = list(threads.map(hash_span, spans))
    return sha256(json.dumps([spans, digests]).encode()).hexdigest(), versions_read


def _versions(files: dict[str, Path]) -> dict[str, _FileVersion]:
    versions = {}
    for name, file in files.items():
        with file.open("rb") as stream:  # Opening makes NFS ask its server again.
            versions[name] = _version(stream)
    return versions


def _version(stream: BinaryIO) -> _FileVersion:
    status = os.fstat(stream.fileno())
    return _FileVersion(
        status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    )


def _ctime_shows_every_write(file: Path) -> bool:
    """Images and object stores invent a ctime, and tmpfs misses writes through a mapping."""
    try:
        with file.open("rb") as stream:
            if _version(stream).ctime_ns % 10**9 == 0:
                return False  # The volume was formatted to keep whole seconds.
            details = Path(f"/proc/self/fdinfo/{stream.fileno()}").read_bytes()
        mounts = Path("/proc/self/mountinfo").read_bytes().splitlines()
    except OSError:
        return False
    mount_id = details.partition(b"mnt_id:")[2].split()[:1]
    return any(
        mount.partition(b" - ")[2].startswith(_LOCAL_FILE_SYSTEMS)
        for mount in mounts
        if mount.split()[:1] == mount_id
    )


def _flush(file: Path) -> bool:
    """A write through a mapping moves the ctime only if the page that it changes was clean."""
    try:
        with file.open("rb") as stream:
            os.fdatasync(stream)
    except OSError:
        return False
    return True
