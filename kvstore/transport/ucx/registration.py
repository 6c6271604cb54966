"""The process through which clients reach one arena. Run as a module, this file is that process.

UCX cannot take a remote key back from one client, but the kernel takes all of them back from a
process that ends. It also keeps UCX, which does not check addresses without RDMA hardware, away
from the shard's index and from other tenants.
"""

import mmap
import os
import select
import socket
import subprocess
import sys

import numpy as np

from kvstore.base.limits import MAX_REPLY_BYTES
from kvstore.transport.host_pages import prefer_huge_pages
from kvstore.transport.ucx.agent import Agent, UcxError
from kvstore.wire import shard_pb2 as pb
from kvstore.wire.channel import Channel
from kvstore.wire.deadline import Deadline

_START_S = 60.0
# Registering faults every page in and pins it.
_SLOWEST_PINNING_BYTES_PER_S = 100e6


class RegistrationProcess:
    """A child process that has one arena registered with UCX. `ArenaRegistration` owns it.

    Its `key` works as soon as the constructor returns. The process ends by itself if the shard
    dies.
    """

    def __init__(self, descriptor: int, loopback: bool) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            arguments = map(str, (theirs.fileno(), descriptor, int(loopback)))
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, *arguments],
                pass_fds=(theirs.fileno(), descriptor),
                stdin=subprocess.DEVNULL,
                stdout=sys.stderr,  # where UCX logs
                env={n: v for n, v in os.environ.items() if not n.startswith(("KVSTORE_", "AWS_"))},
                # Ctrl-C must not reach it, because clients still use it while the shard stops.
                start_new_session=True,
            )
        within_s = _START_S + os.fstat(descriptor).st_size / _SLOWEST_PINNING_BYTES_PER_S
        try:
            channel = Channel(self._socket, Deadline.allowing(within_s))
            self.key = channel.receive(pb.Reply, MAX_REPLY_BYTES)
            if self.key.HasField("refusal"):
                raise UcxError(self.key.refusal.reason)
        except OSError as error:
            self.close()
            raise UcxError(f"the arena cannot be opened to UCX: {error}") from None

    @property
    def is_open(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        """Kills the process. Once this returns, no client can use its key."""
        self._process.kill()
        self._process.wait()
        self._socket.close()


def _serve(connection: socket.socket, descriptor: int, loopback: bool) -> None:
    prefer_huge_pages(memory := mmap.mmap(descriptor, 0))
    arena = np.frombuffer(memory, np.uint8)
    try:
        agent = Agent(loopback, serves=True)
        agent.register(arena.ctypes.data, len(arena))
        key = pb.RemoteKey(agent=agent.metadata(), arena_address=arena.ctypes.data)
        answer = pb.Reply(remote_key=key)
    except UcxError as error:
        answer = pb.Reply(refusal=pb.Refusal(reason=str(error)))
    Channel(connection, Deadline.allowing(_START_S)).send(answer)
    hang_up = select.poll()
    hang_up.register(connection, select.POLLIN)
    hang_up.poll()


if __name__ == "__main__":
    _socket, _descriptor, _loopback = map(int, sys.argv[1:])
    _serve(socket.socket(fileno=_socket), _descriptor, bool(_loopback))
    os._exit(0)  # UCX's threads are still running
