"""`kvstore bench sessions` on real servers."""

import json
import subprocess

import pytest

from support import KVSTORE


@pytest.mark.timeout(900)
def test_sessions_that_outgrow_the_engines_cache_are_reloaded():
    command = [*KVSTORE, "bench", "sessions", "--sessions", "10", "--rounds", "1", "--json"]
    rows = json.loads(subprocess.check_output(command, text=True))["rows"]
    by_name = {(row["what"], row["beside"]): row for row in rows}
    assert by_name["Later turns", "no connector"]["ours"] > 0
    reused = by_name["Reused in those", "unlimited own cache"]
    assert 0 < reused["ours"] <= reused["theirs"]
