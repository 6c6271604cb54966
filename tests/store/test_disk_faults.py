"""Crashes, damage and failing drives: no wrong byte, only the damaged blocks lost, all counted."""

import errno
import json
import os
import random
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from kvstore.store import segment as seg
from kvstore.store import views as v
from kvstore.store.direct_io import DirectFile
from kvstore.store.disk.drive import Drive
from kvstore.store.disk.write_budget import WriteBudget
from lower_tiers import Rig, flip, folder_bytes, open_disk, segments, served
from support import KIB, MIB, chain, held, script, wait_until

BLOCK = 16 * KIB
KEYS = chain("stored", 240)
EIO = OSError(errno.EIO, "Input/output error")


@pytest.fixture(scope="module")
def crasher():
    command = script(Path(__file__).with_name("crasher.py"))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as process:
        yield process


@pytest.mark.parametrize("first_seed", range(0, 200, 10))
def test_200_crashes(crasher, tmp_path, first_seed):
    """Ten in a row on each folder. Every other folder is small, so its reclaims are cut short."""
    size = 4 * MIB if first_seed % 20 else 256 * MIB
    written = []
    for seed in range(first_seed, first_seed + 10):
        print(json.dumps([str(tmp_path), size, seed]), file=crasher.stdin, flush=True)
        while not (line := crasher.stdout.readline()).startswith("ended"):
            written.append(bytes.fromhex(line))
        assert line == "ended by -9\n"
        assert folder_bytes(tmp_path) <= size
        if seed % 2:  # the others' successors recover, and may die in that
            with patch.object(Drive, "next_to_reclaim", return_value=None):
                disk = open_disk(tmp_path, size=size)
            with closing(disk):
                index = disk.catalogue._index
                whole = served(disk, index.key_by_slot[index.published_slots()].tolist())
                assert len(whole) == disk.status().recovered_blocks
                assert whole >= set(written if size > 4 * MIB else written[-10:])
    assert written


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """Four segments, sealed and as a crash leaves them, and where each block lies."""
    sealed, crashed = tmp_path_factory.mktemp("sealed"), tmp_path_factory.mktemp("crashed")
    with Rig(8 * MIB, disk := open_disk(sealed)) as rig:
        for first in range(0, len(KEYS), 8):
            rig.store(KEYS[first : first + 8], BLOCK)
        shutil.copytree(sealed, crashed, dirs_exist_ok=True)
        runs = {key: disk.catalogue.locate(key, 0) for key in KEYS}
    places = {key: (run.segment.name, int(run.headers["offset"][0])) for key, run in runs.items()}
    return {"sealed": sealed, "crashed": crashed}, places


@pytest.fixture(params=["sealed", "crashed"])
def folder(request, originals, tmp_path):
    return Path(shutil.copytree(originals[0][request.param], tmp_path / "d"))


def lying_in(originals, path, start, stop):
    places = originals[1].items()
    return {key for key, (name, at) in places if name == path.name and start - BLOCK < at < stop}


def assert_lost_only(disk, lost):
    with closing(disk):
        assert served(disk, KEYS) == set(KEYS) - lost
        assert disk.status().damaged_blocks == len(lost)


@pytest.mark.parametrize("seed", range(6))
def test_flipped_bits_in_payload(folder, originals, seed):
    rng = random.Random(seed)
    lost = set(rng.sample(KEYS, 12))
    for name, offset in map(originals[1].get, lost):
        flip(folder / name, offset + rng.randrange(BLOCK), rng.randrange(8))
    assert_lost_only(open_disk(folder), lost)


@pytest.mark.parametrize("part", ["index", "headers", "ledger"])
def test_no_block_depends_on_one_flipped_bit_beside_its_payload(originals, tmp_path, part):
    rng = random.Random(0)
    for turn in range(16):
        folder = Path(shutil.copytree(originals[0]["sealed"], tmp_path / str(turn)))
        path = folder / "kvstore-ledger" if part == "ledger" else rng.choice(segments(folder))
        at = 4 * turn + rng.randrange(4) + (0 if part == "headers" else path.stat().st_size - 128)
        flip(path, at + (64 if part != "headers" and turn % 2 else 0), rng.randrange(8))
        assert_lost_only(open_disk(folder), set())


def test_a_broken_header_in_an_unsealed_segment_costs_its_own_block(originals, tmp_path):
    for field_offset in (0, 9, 13, 16, 40, 56):
        folder = Path(shutil.copytree(originals[0]["crashed"], tmp_path / str(field_offset)))
        flip(last := segments(folder)[-1], field_offset)
        assert_lost_only(open_disk(folder), lying_in(originals, last, 4096, 4097))


@pytest.mark.parametrize("seed", range(8))
def test_a_truncated_segment(folder, originals, seed):
    rng = random.Random(seed)
    path = rng.choice(segments(folder))
    size = [0, 1, path.stat().st_size - 1][seed] if seed < 3 else rng.randrange(path.stat().st_size)
    os.truncate(path, size)
    assert_lost_only(open_disk(folder), lost := lying_in(originals, path, size, MIB))
    with closing(open_disk(folder)) as again:
        assert (again.status().blocks, again.status().damaged_blocks) == (240 - len(lost), 0)


def test_a_hole_in_an_unsealed_segment_does_not_hide_what_follows(originals, tmp_path):
    folder = Path(shutil.copytree(originals[0]["crashed"], tmp_path / "d"))
    with (last := segments(folder)[-1]).open("r+b") as file:
        file.write(bytes(4096 + 8 * BLOCK))
    assert lying_in(originals, last, 4096 + 9 * BLOCK, MIB)
    assert_lost_only(open_disk(folder), lying_in(originals, last, 0, 4096 + 8 * BLOCK))


@pytest.mark.parametrize("running", [False, True])
@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 0)])
def test_a_deleted_or_emptied_segment(folder, originals, harm, running):
    disk = open_disk(folder) if running else None
    harm(path := segments(folder)[1])
    assert_lost_only(disk or open_disk(folder), lying_in(originals, path, 0, MIB))


def test_after_its_open_segment_is_deleted_a_drive_goes_on_in_another(tmp_path):
    with Rig(MIB, disk := open_disk(tmp_path)) as rig:
        rig.store(KEYS[:4], BLOCK)
        segments(tmp_path)[0].unlink()
        assert not served(disk, KEYS[:4])
        assert rig.store(KEYS[4:8], BLOCK).damaged_blocks == 4
        assert served(disk, KEYS[4:8]) == set(KEYS[4:8])


def test_a_get_stops_at_a_bad_sector_and_a_put_mends_the_chain(folder, originals):
    name, offset = originals[1][KEYS[21]]
    read = DirectFile.read

    def failing(file, start, views):
        path = os.readlink(f"/proc/self/fd/{file._descriptor}")
        if path.endswith(name) and start <= offset < start + v.length(views):
            raise EIO
        read(file, start, views)

    with Rig(8 * MIB, open_disk(folder)) as rig, patch.object(DirectFile, "read", failing):
        assert rig.get(KEYS, BLOCK) == rig.lookup(KEYS) == 21
        assert (rig.status().damaged_blocks, rig.status().io_errors > 0) == (1, True)
        assert rig.put(KEYS, BLOCK) == rig.get(KEYS, BLOCK) == 240
        assert rig.written().written_blocks == 1


def test_a_drive_that_fails_at_the_start_loses_nothing_for_good(folder):
    with patch.object(DirectFile, "read", side_effect=EIO), closing(open_disk(folder)) as disk:
        assert (disk.status().blocks, disk.status().damaged_blocks) == (0, 240)
    assert_lost_only(open_disk(folder), set())


@pytest.mark.parametrize("call", ["pwritev", "posix_fallocate"])
@pytest.mark.parametrize("number", [errno.EIO, errno.ENOSPC])
def test_failed_writes_are_counted_and_made_good_at_the_stop(tmp_path, call, number):
    with Rig(MIB, disk := open_disk(tmp_path)) as rig:
        with patch.object(os, call, side_effect=OSError(number, os.strerror(number))):
            status = rig.store(KEYS[:40], BLOCK)
        assert (status.dropped_blocks, status.blocks, status.io_errors > 0) == (40, 0, True)
        wait_until(lambda: disk.writable)
    with closing(open_disk(tmp_path)) as again:
        assert served(again, KEYS) == set(KEYS[:40])


def test_what_a_failing_drive_refuses_goes_to_another(tmp_path):
    append = Drive.append

    def failing(drive, *arguments, **named):
        if drive.folder.path.name == "bad":
            raise EIO
        return append(drive, *arguments, **named)

    with Rig(8 * MIB, open_disk(tmp_path / "bad", tmp_path / "good")) as rig:
        with patch.object(Drive, "append", failing):
            status = rig.store(KEYS, BLOCK)
        assert (status.blocks, [drive.io_errors > 0 for drive in status.drives]) == (240, [1, 0])


@pytest.mark.parametrize(("kind", "method"), [(seg, "checksums"), (DirectFile, "write")])
def test_a_put_takes_the_memory_of_a_stuck_write_which_then_counts_for_nothing(
    tmp_path, kind, method
):
    first, second = chain("first", 16), chain("second", 16)
    with Rig(16 * BLOCK, open_disk(tmp_path / "d")) as rig:
        with held(kind, method) as reached:
            assert rig.put(first, BLOCK) == 16
            wait_until(reached)
            assert rig.put(second, BLOCK, max_wait_s=0) == 16
        assert (rig.written().dropped_blocks, rig.status().blocks) == (16, 16)
        shutil.copytree(tmp_path / "d", tmp_path / "crashed")
    with closing(open_disk(tmp_path / "crashed")) as disk:
        assert served(disk, first + second) == set(second)


def test_a_stuck_read_costs_its_own_get_and_no_other(folder):
    with Rig(MIB, open_disk(folder)) as rig:
        with held(DirectFile, "read"):
            assert rig.get(KEYS, BLOCK, max_wait_s=0.05) == 0
            assert rig.put(new := chain("new", 32), BLOCK) == rig.get(new, BLOCK) == 32
        assert rig.get(KEYS, BLOCK) == 240
        assert rig.tiered.memory.status().get_miss_blocks == 240


def test_the_head_is_delivered_while_the_tail_is_being_read(folder):
    with Rig(8 * MIB, open_disk(folder)) as rig:
        assert rig.get(KEYS[:8], BLOCK) == 8
        windows = rig.tiered.read(b"".join(KEYS), np.full(240, BLOCK), 60, 10)
        with held(DirectFile, "read") as reached, closing(windows):
            read = next(windows)
            wait_until(reached)
            assert (len(read.lease.slots), read.remaining_blocks) == (8, 232)
            assert rig.tiered.memory.release(read)


def test_readers_of_one_prefix_share_its_fetch(folder):
    with Rig(32 * MIB, open_disk(folder)) as rig, ThreadPoolExecutor(4) as threads:
        with held(DirectFile, "read"):
            counts = [threads.submit(rig.get, KEYS, BLOCK) for _ in range(4)]
            wait_until(lambda: len(rig.tiered._prefetcher._waiters.get(KEYS[0], ())) == 4)
        assert [count.result() for count in counts] == [240] * 4
        assert rig.status().read_blocks == 240


def test_a_short_get_goes_ahead_of_long_ones(tmp_path, monkeypatch):
    monkeypatch.setattr("kvstore.store.prefetch._SHORT_GET_BYTES", BLOCK)
    long_chains, short = [chain(number, 240) for number in range(3)], chain("short", 1)
    with Rig(32 * MIB, open_disk(tmp_path)) as rig:
        for keys in (*long_chains, short):
            rig.store(keys, BLOCK)
    disk, order = open_disk(tmp_path), []
    disk.readers, disk.read_bytes, read = 1, 4 * BLOCK, disk.read
    disk.read = lambda run, blocks: order.append(run.headers["key"].tobytes()) or read(run, blocks)
    with Rig(64 * MIB, disk) as rig, ThreadPoolExecutor(4) as threads:
        with held(DirectFile, "read"):
            counts = [threads.submit(rig.get, keys, BLOCK) for keys in long_chains]
            wait_until(lambda: len(rig.tiered._prefetcher._waiters) == 3)
            counts.append(threads.submit(rig.get, short, BLOCK))
            wait_until(lambda: len(rig.tiered._prefetcher._waiters) == 4)
        assert [count.result() for count in counts] == [240, 240, 240, 1]
    assert order.index(short[0]) == 1, "only the read that was under way goes before it"


def test_the_work_for_each_fetch_does_not_grow_with_the_number_of_gets(tmp_path):
    chains = [chain(number, 8) for number in range(32)]
    with Rig(32 * MIB, open_disk(tmp_path)) as rig:
        for keys in chains:
            rig.store(keys, BLOCK)
    disk = open_disk(tmp_path)
    disk.read_bytes = BLOCK
    with (
        Rig(64 * MIB, disk) as rig,
        ThreadPoolExecutor(len(chains)) as threads,
        patch.object(disk.catalogue, "locate", wraps=disk.catalogue.locate) as locate,
    ):
        with held(DirectFile, "read"):
            counts = [threads.submit(rig.get, keys, BLOCK) for keys in chains]
            wait_until(lambda: len(rig.tiered._prefetcher._waiters) == len(chains))
        assert [count.result() for count in counts] == [8] * len(chains)
    assert locate.call_count <= 3 * 8 * len(chains)


def test_a_read_that_a_reclaim_overtakes_is_a_miss_and_no_damage(tmp_path):
    with Rig(MIB, disk := open_disk(tmp_path, size=4 * MIB)) as rig:
        rig.store(KEYS[:1], BLOCK)
        run = disk.catalogue.locate(KEYS[0], 0)
        for turn in range(12):
            rig.store(chain(turn, 32), BLOCK)
        assert not disk.read(run, [[v.page_buffer(BLOCK)]])[0]
        assert rig.status().damaged_blocks == 0


def test_a_ring_of_parents_does_not_jam_the_reclaim(tmp_path):
    with Rig(MIB, open_disk(tmp_path, size=4 * MIB)) as rig:
        for turn in range(24):
            keys = chain(turn, 32)
            assert rig.put(keys, BLOCK, parent=keys[-1]) == 32
            status = rig.written()
        assert (status.dropped_blocks, status.moved_bytes, rig.lookup(chain(0, 32))) == (0, 0, 0)


def test_a_backlog_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr("kvstore.store.write_behind.MAX_BACKLOG_BLOCKS", 100)
    with Rig(8 * MIB, open_disk(tmp_path)) as rig:
        assert rig.put(KEYS, BLOCK) == 240
        assert (rig.written().dropped_blocks, rig.status().blocks) == (140, 100)


def test_a_closed_stack_leaves_no_thread(tmp_path):
    before = set(threading.enumerate())
    with Rig(MIB, open_disk(tmp_path)) as rig:
        rig.store(KEYS[:4], BLOCK)
    wait_until(lambda: set(threading.enumerate()) <= before)


def test_a_budget_refills_evenly_to_one_day_and_ignores_a_clock_set_back():
    now = [1000.0]
    budget = WriteBudget(2400, clock=lambda: now[0])
    budget.spend(2400)
    left = []
    for now[0] in (1000, 500, 1000 + 6 * 3600, 1e9):
        left.append(budget.left_bytes)
    assert left == [0, 0, 600, 2400]


@pytest.mark.parametrize("error", [OSError(errno.EMFILE, "Too many open files"), KeyError])
def test_a_passing_error_or_a_crashed_reader_is_a_miss_and_the_blocks_stay(tmp_path, error):
    with Rig(8 * MIB, open_disk(tmp_path)) as rig:
        rig.store(KEYS, BLOCK)
    with Rig(MIB, open_disk(tmp_path)) as rig:
        with (
            patch.object(DirectFile, "__init__", side_effect=error),
            patch("kvstore.base.background._RESTART_S", 0.001),
        ):
            for _ in range(12):  # That is more often than there are readers.
                assert rig.get(KEYS, BLOCK, max_wait_s=600) == 0
        assert (rig.get(KEYS, BLOCK), rig.status().damaged_blocks) == (len(KEYS), 0)
