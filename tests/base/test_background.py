from collections import deque

import numpy as np
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from kvstore.base import background
from kvstore.base.arrays import widened
from kvstore.shard.grpc_service import _Health


@pytest.mark.parametrize(("crashes", "health"), [(1, "SERVING"), (5, "NOT_SERVING")])
def test_a_thread_is_restarted_and_many_crashes_turn_health_red(monkeypatch, crashes, health):
    monkeypatch.setattr(background, "_crashed_at", deque(maxlen=5))
    divisors = [1] + [0] * crashes
    background.keep_running("test", lambda: 1 / divisors.pop()).join()
    answer = _Health().Check(HealthCheckRequest(), None)
    assert (divisors, HealthCheckResponse.ServingStatus.Name(answer.status)) == ([], health)


def test_a_long_column_grows_in_place():
    column = widened(np.arange(10), 100_000)
    wider = widened(column, 4_000_000)
    assert wider.ctypes.data == column.ctypes.data
    assert (wider[:10].tolist(), wider[10:].any()) == (list(range(10)), False)
