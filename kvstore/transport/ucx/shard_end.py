"""The shard's end of the `ucx` transport.

The shard sends a remote key with each lease or reservation. Only a new key stops a writer that was
cut off, and a new key means registering the whole arena again. So such a writer's memory is kept
in quarantine, and the key is replaced only when much has collected there.
"""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from kvstore.base.arrays import Extents
from kvstore.transport.contract import Arena
from kvstore.transport.ucx.agent import UcxError, find_library
from kvstore.transport.ucx.hardware import has_rdma, memlock_shortfall
from kvstore.transport.ucx.registration import RegistrationProcess
from kvstore.wire.channel import Channel
from kvstore.wire.packed import ProtocolError

# How long other clients' transfers have to finish under a key that is being replaced.
_GRACE_S = 1.0
_MAX_QUARANTINED_FRACTION = 1 / 32
_MAX_QUARANTINED_WRITES = 256
_log = logging.getLogger("kvstore.shard")


class ArenaRegistration:
    """Keeps one arena's `RegistrationProcess` running for the sessions, and replaces it.

    `_opening` guards which process is the current one. `_replacing` guards the quarantine, and lets
    one replacement run at a time, during which the old process lives on for a moment.
    """

    def __init__(self, arena: Arena, loopback: bool) -> None:
        self._arena = arena
        self._loopback = loopback
        self._open: RegistrationProcess | None = None
        self._opening = threading.Lock()
        self._replacing = threading.Lock()
        self._quarantine: list[tuple[RegistrationProcess, int, Callable[[], None]]] = []

    def current(self) -> RegistrationProcess:
        if (process := self._open) and process.is_open:
            return process
        with self._opening:
            if self._open and not self._open.is_open:
                self._open.close()
                self._open = None
            self._open = self._open or self._new()
            return self._open

    def quarantine(
        self, process: RegistrationProcess, size_bytes: int, free: Callable[[], None]
    ) -> None:
        """Calls `free` at this or a later call, once `process` has ended and its key is void."""
        with self._replacing:
            self._quarantine.append((process, size_bytes, free))
            self._free_unreachable()
            held_bytes = sum(size for _, size, _ in self._quarantine)
            if (
                held_bytes > len(self._arena.view) * _MAX_QUARANTINED_FRACTION
                or len(self._quarantine) > _MAX_QUARANTINED_WRITES
            ):
                self._replace(process)
                self._free_unreachable()

    def _free_unreachable(self) -> None:
        for entry in self._quarantine[:]:
            process, _, free = entry
            if not process.is_open:
                self._quarantine.remove(entry)
                free()

    def _replace(self, process: RegistrationProcess) -> None:
        try:
            with self._opening:
                if process is self._open:
                    self._open = self._new()
            _log.info("the arena has a new remote key, to free what cut-off ucx writers held")
            time.sleep(_GRACE_S)
        except OSError as error:
            _log.warning("%s", error)
        finally:
            process.close()

    def _new(self) -> RegistrationProcess:
        find_library()
        if (
            has_rdma()
            and not self._loopback
            and (cause := memlock_shortfall(len(self._arena.view)))
        ):
            raise UcxError(cause)
        return RegistrationProcess(self._arena.descriptor, self._loopback)


class UcxShardEnd:
    """The `ShardEnd` of one session that came in by the TCP port and asked for UCX."""

    name = "ucx"

    def __init__(self, registration: ArenaRegistration) -> None:
        self._registration = registration
        self._granted: RegistrationProcess | None = None

    def greet(self, channel: Channel, arena: Arena) -> None:
        self._grant(channel)

    def serve_read(self, channel: Channel, arena: Arena, extents: Extents) -> None:
        self._grant(channel)

    def serve_write(self, channel: Channel, arena: Arena, extents: Extents) -> None:
        self._grant(channel)

    def cut_off(self, channel: Channel, size_bytes: int, free: Callable[[], None]) -> None:
        """Even a dead client's bytes may still be on their way."""
        assert self._granted, "a session is granted a key when it is greeted"
        self._registration.quarantine(self._granted, size_bytes, free)

    def _grant(self, channel: Channel) -> None:
        try:
            self._granted = self._registration.current()
        except UcxError as error:
            raise ProtocolError(str(error)) from None
        channel.send(self._granted.key)


class UcxAccess:
    """Decides whether a shard's clients may use UCX, and gives their sessions a `UcxShardEnd`."""

    def __init__(self, arenas: list[Arena], loopback: bool, allowed: bool) -> None:
        self._registrations = {
            arena.descriptor: ArenaRegistration(arena, loopback) for arena in arenas
        }
        self._allowed = allowed
        self.has_rdma = allowed and not loopback and has_rdma()

    def open_all(self) -> None:
        """Registers every arena now. Otherwise an arena is registered for its first UCX client."""
        with ThreadPoolExecutor() as threads:
            list(threads.map(ArenaRegistration.current, self._registrations.values()))

    def end_for(self, arena: Arena) -> UcxShardEnd:
        if not self._allowed:
            raise ProtocolError("it takes no UCX clients: start it with --ucx")
        return UcxShardEnd(self._registrations[arena.descriptor])
