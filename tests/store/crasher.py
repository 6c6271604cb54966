"""Run as a program, so that it can fork: each line of input is a shard's life, ended by SIGKILL.

It dies at a seeded system call, or in the middle of a write, and prints each key once that is
on the disk.
"""

import itertools
import json
import os
import random
import signal
import sys
from pathlib import Path

from lower_tiers import Rig, open_disk
from support import KIB, MIB, chain

SIZES = [100, 4096, 9000, 64 * KIB, 100 * KIB]
CHAIN_BLOCKS = 6


def arm(rng):
    calls_left = itertools.count(rng.randrange(1, 250), -1)

    def fatal(call):
        def wrapped(*arguments):
            if next(calls_left) > 0:
                return call(*arguments)
            if call is pwritev:  # any of its pages may have reached the drive
                descriptor, views, offset = arguments
                for view in views:
                    for start in range(0, len(view), 4096):
                        if rng.random() < 0.7:
                            call(descriptor, [view[start : start + 4096]], offset + start)
                    offset += len(view)
            return os.kill(os.getpid(), signal.SIGKILL)

        return wrapped

    pwritev = os.pwritev
    for name in ("pwritev", "pwrite", "ftruncate", "posix_fallocate", "rename", "unlink"):
        setattr(os, name, fatal(getattr(os, name)))


def live(folder, size, seed):
    arm(rng := random.Random(seed))
    disk = open_disk(Path(folder), size=size)
    add = disk.catalogue.add

    def announce(segment, headers):
        add(segment, headers)
        os.write(1, "".join(f"{key.hex()}\n" for key in headers["key"].tolist()).encode())

    disk.catalogue.add = announce
    rig = Rig(2 * MIB, disk)
    for turn in itertools.count():
        rig.put(chain(f"{seed}/{turn}", CHAIN_BLOCKS), SIZES[turn % len(SIZES)])
        rig.get(chain(f"{seed}/0", CHAIN_BLOCKS), SIZES[0])
        if rng.random() < 0.5:
            rig.written()


if __name__ == "__main__":
    for line in sys.stdin:
        if not (child := os.fork()):
            signal.alarm(60)
            live(*json.loads(line))
        print("ended by", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
