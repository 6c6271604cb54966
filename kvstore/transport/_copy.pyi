from kvstore.base.arrays import Extents

def copy(
    arena: memoryview,
    extents: Extents,
    skip_bytes: int,
    buffers: list[memoryview],
    to_arena: bool,
    max_threads: int,
    left_s: float,
    /,
) -> int: ...
