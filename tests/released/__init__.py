"""What each release offered its users. See "Releases" in docs/testing.md."""

import subprocess
import sys
from pathlib import Path

_HERE = Path(__file__).parent


def lost(kind):
    """The items of this kind that a release had and that this checkout lacks."""
    lists = (path.read_text().splitlines() for path in _HERE.glob("*.txt"))
    released = {line for lines in lists for line in lines if line.startswith(f"{kind}: ")}
    assert released, f"no release lists the kind {kind!r}"
    # A process of its own has no metrics that other tests registered.
    program = [sys.executable, _HERE / "surface.py", _HERE.parents[1], kind]
    current = subprocess.run(program, stdout=subprocess.PIPE, text=True, check=True, timeout=200)
    return sorted(released - set(current.stdout.splitlines()))
