"""What the tests share: blocks that prove themselves, and a client that goes frame by frame."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from hashlib import shake_128
from unittest.mock import patch

import numpy as np
import psutil
import pytest
from prometheus_client import REGISTRY

from kvstore.client import Client
from kvstore.client.buffers import HostBuffers
from kvstore.transport.shm import ShmClientEnd
from kvstore.transport.tcp import TcpClientEnd
from kvstore.wire import control, packed
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.address import Address
from kvstore.wire.channel import Channel
from kvstore.wire.deadline import Deadline

KIB, MIB = 1 << 10, 1 << 20
KVSTORE = [sys.executable, "-m", "kvstore"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
STEPS = ["granted", "half_copied", "copied"]


def chain(name, count):
    return [shake_128(f"{name}/{index}".encode()).digest(16) for index in range(count)]


def payload(key, size):
    """The one right content of a key."""
    return np.random.default_rng(list(key)).bytes(size)


def noise(device, *shape):
    import torch  # the processes that fault tests start do without it

    return torch.randint(256, shape, dtype=torch.uint8, device=device)


def put(cache, keys, size, **arguments):
    return cache.put(keys, [payload(key, size) for key in keys], **arguments)


def checked_get(cache, keys, size, **arguments):
    into = [bytearray(size) for _ in keys]
    count = cache.get(keys, into, **arguments)
    for key, block in zip(keys[:count], into, strict=False):
        assert block == payload(key, size)
    return count


def ranking(policy, blocks):
    slots = np.array(blocks, np.int64)
    return slots[np.lexsort(policy.sort_keys(slots))].tolist()


def status(shard, token=""):
    reply = control.read_status(Address.parse(shard.address), 20, control.Credentials(token))
    assert reply.pool.free_bytes + reply.pool.used_bytes == reply.pool.capacity_bytes
    return reply


def wait_until(condition, timeout_s=20):
    give_up_at = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < give_up_at, "the condition never came true"
        time.sleep(0.01)
    return result


def assert_no_leak(shard):
    def settled():
        pool = status(shard).pool
        return pool.leases == pool.reservations == pool.reserved_bytes == 0

    wait_until(settled)


def freeze(process):
    process.send_signal(signal.SIGSTOP)
    await_frozen(process)


def await_frozen(process):
    state = os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
    assert state.si_code == os.CLD_STOPPED


def stop(shard, by=signal.SIGTERM):
    shard.process.send_signal(by)
    assert shard.process.wait(60) == (0 if by == signal.SIGTERM else -by)


def command(*arguments, **variables):
    """Runs `kvstore`, which must not end in a traceback."""
    done = subprocess.run(
        [*KVSTORE, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=200,
        env=os.environ | variables,
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


def python_path_with(folder):
    """A value for a child process's PYTHONPATH, which puts the folder before our own."""
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def script(path, *arguments):
    """The command that runs a file of the tests as a program, which can import their helpers."""
    python_path = python_path_with(os.path.dirname(__file__))
    return ["env", f"PYTHONPATH={python_path}", sys.executable, path, *arguments]


def refusal(*flags):
    """Why `kvstore serve` does not start."""
    done = command("serve", "--memory", "1MiB", "--listen", "127.0.0.1:0", *flags)
    assert done.returncode
    return done.stderr


def assert_on_both_sides_of_a_fork(work):
    assert work("before")
    if not (child := os.fork()):
        passed = False
        try:
            passed = work("child")
        finally:
            os._exit(not passed)
    assert work("parent")
    assert os.waitpid(child, 0)[1] == 0


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def troubles(address, cause):
    labels = {"shard": address, "cause": cause}
    return REGISTRY.get_sample_value("kvstore_client_troubles_total", labels) or 0


def need(available, what):
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def holding_at(step, action):
    """A `HostBuffers.to_send`, which reads use too, that runs `action` at one of STEPS."""
    to_send = HostBuffers.to_send

    def held(self, positions):
        [buffers] = to_send(self, positions)
        half = len(buffers) // 2
        for name, batch in zip(STEPS, (buffers[:half], buffers[half:], []), strict=True):
            if name == step:
                action()
            yield batch

    return held


@contextmanager
def held(kind, method, after_calls=0):
    """Stops background calls of a method until the block ends. Yields a test for that."""
    original, reached, go = getattr(kind, method), threading.Event(), threading.Event()
    passes = threading.Semaphore(after_calls)

    def hold(*arguments, **named):
        if not passes.acquire(blocking=False):
            reached.set()
            assert go.wait(60)
        return original(*arguments, **named)

    with patch.object(kind, method, hold):
        try:
            yield reached.is_set
        finally:
            go.set()


@contextmanager
def without_key(lost_key, *methods):
    """The shard is asked for a key that it does not have, in place of this one."""

    def hiding(call):
        def hide(client, keys, *more, **named):
            return call(client, [bytes(16) if k == lost_key else k for k in keys], *more, **named)

        return hide

    with ExitStack() as stack:
        for name in methods:
            stack.enter_context(patch.object(Client, name, hiding(getattr(Client, name))))
        yield


def sign_in(shard):
    return control.sign_in(Address.parse(shard.address), "", Deadline.allowing(10))[1]


class RawClient:
    def __init__(self, shard, transport, greet=True, offer=None):
        offer = offer or sign_in(shard)
        if transport == "shm":
            self.end = ShmClientEnd(offer.shm_socket)
        else:
            self.end = TcpClientEnd(Address("127.0.0.1", offer.frames_port))
        deadline = Deadline.allowing(30)
        self.channel = Channel(self.end.dial(deadline), deadline)
        if greet:
            self.ask("welcome", hello=pb.Hello(ticket=offer.ticket))
            self.end.greet(self.channel)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.channel.close()
        self.end.close()

    def ask(self, expected, **request):
        return getattr(self.channel.ask(pb.Request(**request), expected), expected)

    def reserve(self, keys, size):
        sizes = packed.pack_numbers(np.full(len(keys), size))
        return self.ask("reserved", reserve={"keys": b"".join(keys), "sizes": sizes})

    def refusal(self):
        return self.channel.receive(pb.Reply, MIB).refusal.reason
