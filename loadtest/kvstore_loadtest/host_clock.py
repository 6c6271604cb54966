"""A wall clock that a test can step, for the shards that it starts."""

from pathlib import Path

_SHIFTED_TIME = """
import os, pathlib, sys, time
shift, real_ns = pathlib.Path(__file__).with_name("shift").open("rb", 0), time.time_ns
def now_ns():
    # gRPC compares this with a clock that its C code reads, so only kvstore is misled.
    is_ours = sys._getframe(2).f_globals["__name__"].startswith("kvstore")
    return real_ns() + int(os.pread(shift.fileno(), 16, 0)) * 10**9 * is_ours
time.time_ns, time.time = lambda: now_ns(), lambda: now_ns() / 1e9
"""


class HostClock:
    """Python programs that run `within` this command read the time that `shift` sets."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        (folder / "sitecustomize.py").write_text(_SHIFTED_TIME)
        self._path = folder / "shift"
        self._path.touch()
        self.within = [
            "sh",
            "-c",
            'PYTHONPATH="$0${PYTHONPATH:+:$PYTHONPATH}" exec "$@"',
            str(folder),
        ]
        self.shift(0)

    def shift(self, seconds: int) -> None:
        with self._path.open("r+") as file:
            file.write(f"{seconds:16}")
