import gc
import threading

import pytest

pytest.register_assert_rewrite("engine", "checking_worker")

from engine import Engine, write_model  # noqa: E402

from support import wait_until  # noqa: E402


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def start_engine(shard, model):
    """At the end no engine may hold a page, a job or a thread, and the shard no lease."""
    engines = []

    def start(address=shard.address, model=model, **arguments):
        engines.append(Engine(address, model, **arguments))
        return engines[-1]

    yield start
    try:
        for engine in engines:
            engine.assert_nothing_is_held()
    finally:
        for engine in engines:
            engine.close()
    wait_until(no_thread_is_left)


def no_thread_is_left():
    if left := [each for each in threading.enumerate() if each.name.startswith("kvstore")]:
        gc.collect()  # Nobody closes the client of an engine that failed to start.
    return not left
