"""Real shards whose eviction policy goes by a trace's timestamps instead of the host's clock."""

import os
from contextlib import contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile
from unittest.mock import patch

import numpy as np

from kvstore_loadtest.eviction.replay import RealTier
from support import python_path_with


@contextmanager
def tier_in_trace_time(*arguments):
    """The policy learns from the gaps between prompts, which a busy host would stretch."""
    python_path = python_path_with(Path(__file__).with_name("trace_clock"))
    with NamedTemporaryFile() as clock:
        now_s = np.memmap(clock.name, np.float64, "w+", shape=1)
        variables = {"TRACE_CLOCK": clock.name, "PYTHONPATH": python_path}
        with patch.dict(os.environ, variables), RealTier(*arguments) as tier:
            tier.wait_until = now_s.fill
            yield tier
