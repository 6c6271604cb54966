import pytest

from released import lost


@pytest.mark.parametrize("kind", ["python", "command", "rpc", "metric", "helm", "build"])
def test_nothing_that_was_released_is_lost(kind):
    assert lost(kind) == []
