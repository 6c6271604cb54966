"""What `kvstore serve` was told."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kvstore.shard.statefulset import Pod
from kvstore.store.disk.spec import DiskSpec
from kvstore.wire.address import Address
from kvstore.wire.tls import Tls


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of `kvstore serve`, whose --help gives their meanings and defaults.

    Construction raises ValueError for an option that lacks another one that it needs.
    """

    memory_bytes: int
    listen: Address
    frames_port: int
    metrics: Address | None
    grace_s: float
    policy: str = "placement"
    ucx: bool | None = None

    disks: Sequence[DiskSpec]
    disk_writes_per_day: int | None
    backing: str | None
    backing_size: int | None
    backing_age_s: float | None
    backing_region: str | None

    redis: str | None = field(repr=False)
    shard_id: str | None
    advertise: Address | None
    zone: str | None
    region: str | None
    copies: int
    handoff_rate: int
    pod: Pod | None = None
    spare: bool = True
    redis_prefix: str | None = None

    tenants: Path | None
    token: str | None = field(repr=False)
    admin_token: str | None = field(repr=False)
    token_file: Path | None = None
    admin_token_file: Path | None = None
    allow_anonymous: bool
    tls_cert: Path | None
    tls_key: Path | None
    tls_ca: Path | None
    tls_name: str | None
    mutual_tls: bool

    def __post_init__(self) -> None:
        for given, needed, rule in (
            (self.backing_size, self.backing, "--backing-size needs --backing"),
            (self.backing_age_s, self.backing, "--backing-age needs --backing"),
            (self.backing_region, self.backing, "--backing-region needs --backing"),
            (self.disk_writes_per_day, self.disks, "--disk-writes-per-day needs --disk"),
            (self.copies > 1, self.redis, "--copies needs --redis"),
            (self.redis_prefix, self.redis, "--redis-prefix needs --redis"),
            (self.pod, self.redis, "--pod needs --redis"),
            (self.tls_key or self.tls_ca, self.tls_cert, "--tls-key and --tls-ca need --tls-cert"),
            (self.mutual_tls, self.tls_ca, "--mutual-tls needs --tls-ca"),
            (
                self.token or self.token_file,
                not self.tenants,
                "with --tenants, tokens go in that file and not --token",
            ),
            (self.token, not self.token_file, "give --token or --token-file, and not both"),
            (
                self.admin_token,
                not self.admin_token_file,
                "give --admin-token or --admin-token-file, and not both",
            ),
        ):
            if given and not needed:
                raise ValueError(rule)

    @property
    def tls(self) -> Tls | None:
        return (
            Tls(self.tls_ca, self.tls_cert, self.tls_key, self.tls_name) if self.tls_cert else None
        )
