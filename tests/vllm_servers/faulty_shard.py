"""Runs `kvstore serve` as a shard that loses or spoils blocks, as the files in a folder tell it to.

It appends each key that is put to `keys`. It acts as if it did not have the key in `lost`. While
`spoil` exists, it stores zeros in place of every checkpoint.
"""

import sys
from pathlib import Path

from kvstore.cli import main
from kvstore.store.tiered_store import TieredStore

folder = Path(sys.argv[1])
reserve, commit = TieredStore.reserve, TieredStore.commit


def losing(method):
    def call(store, *arguments):
        lost = (folder / "lost").read_bytes()
        if lost:
            arguments = [a.replace(lost, bytes(16)) if type(a) is bytes else a for a in arguments]
        return method(store, *arguments)

    return call


def recording(store, keys, *arguments):
    with open(folder / "keys", "ab") as file:
        file.write(keys)
    return reserve(store, keys, *arguments)


def spoiling(store, put, *arguments):
    if put.reservation.checkpoint and (folder / "spoil").exists():
        for offset, size in put.reservation.extents.tolist():
            store.arena[offset : offset + size] = bytes(size)
    return commit(store, put, *arguments)


TieredStore.reserve, TieredStore.commit = recording, spoiling
for name in ("lookup", "probe", "read"):
    setattr(TieredStore, name, losing(getattr(TieredStore, name)))
main(sys.argv[sys.argv.index("serve") :])
