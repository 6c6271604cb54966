"""The release workflow runs this on each wheel and image. It needs nothing but kvstore."""

import os

import kvstore
from kvstore.local import local_shard

with local_shard(8 << 20) as shard:
    for transport in ("shm", "tcp"):
        keys = kvstore.Namespace("model", "revision", transport, 16).keys(range(64))
        blocks, into = [os.urandom(4096) for _ in keys], [bytearray(4096) for _ in keys]
        with kvstore.connect(shard.address, transport, timeout_s=30) as cache:
            assert (cache.put(keys, blocks), cache.get(keys, into), into) == (4, 4, blocks)
print("A shard stored blocks and served them.")
