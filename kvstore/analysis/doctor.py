"""Checks of this host and of the way to each shard. Each that finds fault says how to mend it."""

import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from kvstore.base.units import format_size
from kvstore.client.inspection import check_transport
from kvstore.store.direct_io import DirectFile
from kvstore.transport.ucx import hardware
from kvstore.transport.ucx.agent import UcxError, find_library
from kvstore.transport.ucx.staging import MAX_STAGING_BUFFERS, STAGING_BUFFER_BYTES
from kvstore.wire.address import Address
from kvstore.wire.control import Credentials, RefusedError, sign_in
from kvstore.wire.deadline import Deadline

_SIGN_IN_S = 3.0
_HUGE_PAGES = "sys/kernel/mm/transparent_hugepage/shmem_enabled"


@dataclass(frozen=True)
class Check:
    """The result of one check, which `kvstore doctor` prints as a row."""

    name: str
    # "absent" is hardware that this host does without. "slow" works, and "broken" does not.
    state: Literal["ok", "absent", "slow", "broken"]
    found: str
    remedy: str = ""


def check_host(memory_bytes: int | None, root: Path = Path("/")) -> Iterator[Check]:
    """`memory_bytes` is the arena of a shard that is to run here."""
    rdma = hardware.has_rdma(root)
    yield _rdma(root)
    try:
        yield Check("UCX", "ok", find_library())
    except UcxError as error:
        cause, _, remedy = str(error).partition(": ")
        yield Check("UCX", "slow" if rdma else "absent", cause, remedy)
    yield _gpu_direct(root, rdma)
    yield _memlock(memory_bytes or MAX_STAGING_BUFFERS * STAGING_BUFFER_BYTES, root, rdma)
    yield _huge_pages(root)


def check_folder(folder: Path) -> Check:
    name = f"Direct I/O in {folder}"
    try:
        # The shard would make what is missing.
        nearest = next(each for each in (folder, *folder.absolute().parents) if each.exists())
        with (
            tempfile.NamedTemporaryFile(dir=nearest, prefix=".kvstore-doctor-") as trial,
            DirectFile(Path(trial.name), os.O_WRONLY) as file,
        ):
            direct = file.direct
    except OSError as error:
        return Check(name, "broken", str(error), "give the shard's user a folder that it can write")
    if direct:
        return Check(name, "ok", "supported")
    return Check(name, "slow", "the page cache is in the way", "use ext4 or XFS on a local drive")


def find_shards(seed: Address, credentials: Credentials) -> list[Address]:
    try:
        _, offer = sign_in(seed, credentials, Deadline.allowing(_SIGN_IN_S))
        return [Address.parse(member.address) for member in offer.topology.members] or [seed]
    except (OSError, ValueError):
        return [seed]  # its check will say why


def check_shard(address: Address, credentials: Credentials) -> Check:
    name = f"Shard {address}"
    try:
        way = check_transport(address, "auto", credentials)
    except RefusedError as error:
        return Check(name, "broken", str(error), "give a tenant's token in KVSTORE_TOKEN")
    except OSError as error:
        remedy = (
            "start it with `kvstore serve`, open its --listen and --frames-port in the firewall, "
            "and set KVSTORE_TLS_CA if it speaks TLS"
        )
        return Check(name, "broken", str(error), remedy)
    found = f"by {way.transport}, with a round trip of {way.round_trip_s * 1e6:,.0f} µs"
    if way.transport != "tcp" or not hardware.has_rdma():
        return Check(name, "ok", found)
    if not way.shard_has_rdma:
        return Check(name, "slow", found, "start it with --ucx, on a host with an RDMA device")
    remedy = "check the fabric with ib_write_bw, and UCX_TLS and UCX_NET_DEVICES on both hosts"
    try:
        check_transport(address, "ucx", credentials)
    except OSError as error:
        found += f". {error}"
    return Check(name, "slow", found, remedy)


def _rdma(root: Path) -> Check:
    name, ports = "RDMA devices", hardware.rdma_ports(root)
    if not ports:
        remedy = "without one, remote shards use tcp. With one, load its driver and rdma-core"
        return Check(name, "absent", "none", remedy)
    if not (active := [port for port, is_active in ports.items() if is_active]):
        remedy = "check the cable and `ip link`, and on InfiniBand the subnet manager"
        return Check(name, "slow", f"{', '.join(ports)} down", remedy)
    if not hardware.has_rdma(root):
        remedy = "`modprobe ib_uverbs`, or give the container /dev/infiniband by a device plugin"
        return Check(name, "slow", "no /dev/infiniband/uverbs*", remedy)
    return Check(name, "ok", f"{', '.join(active)} active")


def _gpu_direct(root: Path, rdma: bool) -> Check:
    name, driver = "GPUDirect RDMA", root / "proc/driver/nvidia/version"
    if not (driver.exists() and rdma):
        lacking = "RDMA device" if driver.exists() else "NVIDIA driver"
        return Check(name, "absent", f"no {lacking}")
    if means := hardware.gpu_direct_means(root):
        return Check(name, "ok", f"by {means}")
    remedy = "`modprobe nvidia_peermem`, or install NVIDIA's open kernel modules"
    return Check(name, "slow", "bytes pass through host memory", remedy)


def _memlock(needed_bytes: int, root: Path, rdma: bool) -> Check:
    limit_bytes = hardware.lockable_bytes(root)
    found = "no limit" if limit_bytes is None else format_size(limit_bytes)
    if limit_bytes is None or limit_bytes >= needed_bytes:
        return Check("memlock", "ok", found)
    found += f", and RDMA pins {format_size(needed_bytes)}"
    return Check("memlock", "broken" if rdma else "absent", found, hardware.RAISE_MEMLOCK)


def _huge_pages(root: Path) -> Check:
    name = "Huge pages"
    if not (setting := root / _HUGE_PAGES).exists():
        return Check(name, "absent", "this kernel has no transparent ones")
    mode = "".join(re.findall(r"\[(\w+)\]", setting.read_text()))
    if mode in ("always", "within_size", "force"):
        return Check(name, "ok", f"{mode}, for shared memory")
    remedy = f"on the shard's host, `echo within_size > /{_HUGE_PAGES}`"
    return Check(name, "slow", f"{mode}, so an arena is slower to map and to pin", remedy)
