"""A folder's fingerprint follows whatever an engine might load from it, and nothing else."""

import json
import mmap
import multiprocessing
import os
import shutil
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kvstore.engine import digest_cache, weights
from support import wait_until

# What the first release computes for `folder`. Stored blocks are keyed by it.
RELEASED = "aed6bc2a1d19a6347cfa521fd59a635648f744ce16883e45010dd9b65cc209d0"
WAIT_S = 60


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(weights, "_SPAN_BYTES", 64)
    monkeypatch.setattr(weights, "_READ_BYTES", 16)
    (tmp_path / "model/parts").mkdir(parents=True)
    (tmp_path / "model/model.safetensors").write_bytes(bytes(200))
    (tmp_path / "model/parts/one.safetensors").write_bytes(bytes(10))
    index = {"weight_map": {"a": "parts/one.safetensors"}}
    (tmp_path / "model/model.safetensors.index.json").write_text(json.dumps(index))
    return tmp_path / "model"


def test_every_byte_counts(folder):
    seen = {weights.fingerprint(folder)}
    for place in range(200):
        (folder / "model.safetensors").write_bytes(bytes(place) + b"\1" + bytes(199 - place))
        seen.add(weights.fingerprint(folder))
    (folder / "parts/one.safetensors").write_bytes(bytes(11))
    assert len(seen | {weights.fingerprint(folder)}) == 202


def test_the_path_and_files_that_no_engine_loads_do_not_count(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    for name in ("README.MD", "LICENSE", ".gitattributes", "tokenizer.json", "parts/two.bin"):
        (copy / name).write_text("anything")
    assert weights.fingerprint(copy) == weights.fingerprint(folder)


def test_a_folder_without_weights_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=f"no weights in {tmp_path}"):
        weights.fingerprint(tmp_path)


def test_a_link_that_moved_after_the_start_is_a_change(folder, tmp_path):
    older = shutil.copytree(folder, tmp_path / "older")
    (current := tmp_path / "current").symlink_to(folder)
    started_ns = weights.changed_ns(current) + 1
    assert weights.loaded_fingerprint(current, started_ns) == weights.fingerprint(folder)

    def move_link():
        current.unlink()
        current.symlink_to(older)
        return current.lstat().st_ctime_ns > started_ns  # the file system's clock is coarse

    wait_until(move_link)
    with pytest.raises(weights.WeightsChangedError, match="changed after the engine started"):
        weights.loaded_fingerprint(current, started_ns)


@pytest.fixture
def cache_folder(folder, tmp_path):
    return tmp_path / f"kvstore-digests-{os.geteuid()}"


@pytest.fixture
def hashings(folder, tmp_path, monkeypatch):
    """Counts how often any process hashes files, which are taken to be on a local disk."""
    log, hash_files = tmp_path / "hashings", weights._hash_files
    log.touch()

    def counted(*arguments):
        with log.open("a") as stream:
            stream.write("x")
        return hash_files(*arguments)

    monkeypatch.setattr(weights, "_hash_files", counted)
    monkeypatch.setattr(weights, "_ctime_shows_every_write", lambda file: True)
    settle(folder)
    return lambda: log.stat().st_size


def settle(folder):
    wait_until(lambda: time.time_ns() > weights.changed_ns(folder) + weights._FINE_TICK_NS)


def test_processes_that_start_at_once_hash_once(folder, hashings, monkeypatch):
    context = multiprocessing.get_context("fork")
    arrived, results, lock = context.Barrier(4), context.Queue(), digest_cache._lock

    def lock_together(descriptor):
        arrived.wait(WAIT_S)
        lock(descriptor)

    monkeypatch.setattr(digest_cache, "_lock", lock_together)
    ranks = [
        context.Process(target=lambda: results.put(weights.fingerprint(folder))) for _ in range(4)
    ]
    for rank in ranks:
        rank.start()
    assert [results.get(timeout=WAIT_S) for _ in ranks] == [RELEASED] * 4
    for rank in ranks:
        rank.join(WAIT_S)
    assert hashings() == 1


@pytest.mark.parametrize("change", ["in place", "replaced", "renamed", "added"])
def test_a_change_that_keeps_size_and_mtime_is_hashed_again(folder, hashings, change):
    assert weights.fingerprint(folder) == weights.fingerprint(folder) == RELEASED
    assert hashings() == 1
    file = folder / "model.safetensors"
    before = file.stat()
    if change == "renamed":
        file = file.rename(folder / "other.safetensors")
    elif change == "added":
        (folder / "more.safetensors").write_bytes(b"1")
    else:
        if change == "replaced":
            file.unlink()
        file.write_bytes(b"1" * 200)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert weights.fingerprint(folder) != RELEASED


@pytest.mark.parametrize("where", [None, "/dev/shm"])
def test_a_write_through_an_open_mapping_is_hashed_again(folder, where, monkeypatch):
    monkeypatch.setattr(weights, "_COARSE_TICK_NS", 0)
    with tempfile.NamedTemporaryFile(dir=where) as file:
        file.truncate(100)
        with mmap.mmap(file.fileno(), 100) as mapping:
            mapping[0] = 1
            settle(Path(file.name))
            first = weights.fingerprint(Path(file.name))
            mapping[0] = 2
            assert weights.fingerprint(Path(file.name)) != first


def test_a_digest_from_the_tick_of_the_last_write_is_not_reused(folder, hashings, monkeypatch):
    monkeypatch.setattr(weights, "_FINE_TICK_NS", 3600 * 10**9)
    assert weights.fingerprint(folder) == weights.fingerprint(folder)
    assert hashings() == 2


def test_a_link_that_moved_away_and_back_during_hashing_leaves_no_digest(
    folder, hashings, tmp_path, monkeypatch
):
    other = shutil.copytree(folder, tmp_path / "other")
    (other / "model.safetensors").write_bytes(b"1" * 200)
    (current := tmp_path / "current").symlink_to(folder)

    def move_link(*_):
        current.unlink()
        current.symlink_to(other)
        return ThreadPoolExecutor(1)

    with monkeypatch.context() as patch:
        patch.setattr(weights, "ThreadPoolExecutor", move_link)
        assert weights.fingerprint(current) != RELEASED
    assert weights.fingerprint(folder) == RELEASED


def test_on_other_file_systems_only_engines_that_had_started_share(folder, hashings, monkeypatch):
    monkeypatch.setattr(weights, "_ctime_shows_every_write", lambda file: False)
    monkeypatch.setattr(weights, "_COARSE_TICK_NS", 0)
    starts_ns = [time.time_ns() for _ in range(3)]
    assert {weights.loaded_fingerprint(folder, start_ns) for start_ns in starts_ns} == {RELEASED}
    assert hashings() == 1
    assert weights.loaded_fingerprint(folder, time.time_ns()) == RELEASED
    assert hashings() == 2


def test_damage_to_any_byte_of_an_entry_costs_one_hashing(folder, hashings, cache_folder):
    weights.fingerprint(folder)
    [entry] = cache_folder.iterdir()
    intact = entry.read_bytes()
    damaged = [intact[:at] + bytes([intact[at] ^ 1]) + intact[at + 1 :] for at in range(72)]
    for count, content in enumerate([b"", intact[:-1], *damaged], start=2):
        entry.write_bytes(content)
        assert weights.fingerprint(folder) == weights.fingerprint(folder) == RELEASED
        assert hashings() == count


def test_a_cache_that_cannot_be_made_costs_only_time(folder, cache_folder, caplog):
    cache_folder.write_text("a file is in the way")
    assert weights.fingerprint(folder) == RELEASED
    assert "hashes the weights by itself" in caplog.text


@pytest.mark.parametrize("flaw", ["open folder", "open entry", "link", "other owner"])
def test_a_digest_that_another_user_could_have_written_is_ignored(
    folder, hashings, cache_folder, tmp_path, monkeypatch, flaw
):
    write = digest_cache.DigestEntry.write
    with monkeypatch.context() as patch:
        patch.setattr(
            digest_cache.DigestEntry, "write", lambda entry, _, ns: write(entry, "0" * 64, ns)
        )
        weights.fingerprint(folder)
    assert weights.fingerprint(folder) == "0" * 64
    if flaw == "open folder":
        cache_folder.chmod(0o777)
    elif flaw == "open entry":
        next(cache_folder.iterdir()).chmod(0o666)
    elif flaw == "link":
        cache_folder.symlink_to(cache_folder.rename(tmp_path / "elsewhere"))
    else:
        user = os.geteuid() + 1
        cache_folder.rename(tmp_path / f"kvstore-digests-{user}")
        monkeypatch.setattr(os, "geteuid", lambda: user)
    assert weights.fingerprint(folder) == RELEASED


@pytest.mark.parametrize("bound", ["_MAX_STALL_S", "_MAX_WAIT_S"])
def test_the_wait_for_a_frozen_process_ends(folder, hashings, monkeypatch, caplog, bound):
    holding, thaw = threading.Event(), threading.Event()

    def freeze_once(file):
        if not holding.is_set():
            holding.set()
            thaw.wait(WAIT_S)
        return True

    monkeypatch.setattr(weights, "_flush", freeze_once)
    monkeypatch.setattr(digest_cache, bound, 0.1)
    with ThreadPoolExecutor(1) as thread:
        frozen = thread.submit(weights.fingerprint, folder)
        assert holding.wait(WAIT_S)
        assert weights.fingerprint(folder) == RELEASED
        assert not frozen.done()
        thaw.set()
    assert "another process has not finished" in caplog.text


def test_the_cache_is_bounded(folder, cache_folder, monkeypatch):
    monkeypatch.setattr(digest_cache, "_MAX_ENTRIES", 4)
    for size in range(1, 20):
        (folder / "model.safetensors").write_bytes(bytes(size))
        weights.fingerprint(folder)
        assert 1 <= len(list(cache_folder.iterdir())) <= 5
