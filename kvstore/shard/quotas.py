"""Reads and checks the file that --tenants names."""

import re
import tomllib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from kvstore.base.limits import MAX_TENANTS
from kvstore.base.units import format_size, parse_duration, parse_size
from kvstore.wire.tokens import check_tokens

_MAX_FILE_BYTES = 1 << 20
# A name becomes part of paths, Redis keys and metric labels.
_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,62}")
_SETTINGS = ("token", "memory", "disk", "ttl", "regions")


@dataclass(frozen=True)
class Quota:
    """One tenant's entry in the --tenants file.

    Sizes are for each shard. Tenants whose size is None split what the others leave equally.
    """

    name: str
    tokens: tuple[str, ...] = field(default=(), repr=False)
    memory_bytes: int | None = None
    disk_bytes: int | None = None
    ttl_s: float | None = None
    regions: frozenset[str] | None = None

    def allows(self, region: str) -> bool:
        return self.regions is None or region.strip().lower() in self.regions


def read_quotas(path: Path) -> list[Quota]:
    """Raises ValueError for a bad file, with a message that never quotes a token."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_FILE_BYTES + 1)
        if len(text) > _MAX_FILE_BYTES:
            raise ValueError(f"it is over the limit of {format_size(_MAX_FILE_BYTES)}")
        quotas = [_quota(*each) for each in _lowered(tomllib.loads(text)).items()]
        if not 1 <= len(quotas) <= MAX_TENANTS:
            raise ValueError(f"it must have from 1 to {MAX_TENANTS} tenants, not {len(quotas)}")
        name_by_token: dict[str, str] = {}
        for quota in quotas:
            for token in quota.tokens:
                if (other := name_by_token.setdefault(token, quota.name)) != quota.name:
                    raise ValueError(f"[{other}] and [{quota.name}] have the same token")
    except UnicodeDecodeError:
        raise ValueError(f"--tenants {path}: it is not UTF-8 text") from None
    except tomllib.TOMLDecodeError as error:
        unseen = ". It has no-break spaces: type plain ones" * ("\N{NO-BREAK SPACE}" in text)
        raise ValueError(f"--tenants {path}: it is not TOML: {error}{unseen}") from None
    except RecursionError:
        raise ValueError(f"--tenants {path}: it is nested too deeply") from None
    except (OSError, ValueError) as error:
        raise ValueError(f"--tenants {path}: {error}") from None
    return quotas


def divide_capacity(quotas: list[Quota], memory_bytes: int, disk_bytes: int) -> list[Quota]:
    """Returns the quotas with every size filled in. Without a disk, every disk size is 0."""
    memory = _divide([quota.memory_bytes for quota in quotas], memory_bytes, "--memory")
    disk = _divide([each.disk_bytes if disk_bytes else 0 for each in quotas], disk_bytes, "--disk")
    return [
        replace(quota, memory_bytes=of_memory, disk_bytes=of_disk)
        for quota, of_memory, of_disk in zip(quotas, memory, disk, strict=True)
    ]


def _divide(wanted: list[int | None], total_bytes: int, flag: str) -> list[int]:
    if (left_bytes := total_bytes - sum(filter(None, wanted))) < 0:
        raise ValueError(
            f"the tenants' quotas add up to {format_size(total_bytes - left_bytes)}, "
            f"and {flag} is {format_size(total_bytes)}"
        )
    return [left_bytes // wanted.count(None) if size is None else size for size in wanted]


def _quota(name: str, table: Any) -> Quota:
    if not isinstance(table, dict):
        raise ValueError("a setting stands before the first [NAME] of a tenant")
    if not _NAME.fullmatch(name):
        raise ValueError(f"the name {name[:80]!r} must be up to 63 letters, digits, - and _")
    settings = _lowered(table)
    if unknown := settings.keys() - _SETTINGS:
        raise ValueError(f"[{name}] has {min(unknown)[:80]!r}, and may have {', '.join(_SETTINGS)}")

    def read(setting: str, parse: Callable[[str], Any]) -> Any:
        try:
            return parse(str(settings[setting])) if setting in settings else None
        except ValueError as error:
            raise ValueError(f"{setting} of [{name}]: {error}") from None

    given = settings.get("token")
    given = given if isinstance(given, list) else [given]
    if not all(map(_is_text, given)):
        raise ValueError(f'[{name}] needs a line token = "…", or token = ["…", "…"]')
    try:
        tokens = check_tokens(given)
    except ValueError as error:
        raise ValueError(f"token of [{name}]: {error}") from None
    regions = settings.get("regions")
    if regions is not None:
        regions = [regions] if isinstance(regions, str) else regions
        if not (isinstance(regions, list) and regions and all(map(_is_text, regions))):
            raise ValueError(f'regions of [{name}] must be like ["eu-west", "eu-north"]')
        regions = frozenset(region.strip().lower() for region in regions)
    disk_bytes = read("disk", lambda text: 0 if text.strip() == "0" else parse_size(text))
    memory_bytes, ttl_s = read("memory", parse_size), read("ttl", parse_duration)
    return Quota(name, tokens, memory_bytes, disk_bytes, ttl_s, regions)


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _lowered(table: dict[str, Any]) -> dict[str, Any]:
    lowered: dict[str, Any] = {}
    for name, value in table.items():
        if name.lower() in lowered:
            raise ValueError(f"{name[:80]!r} stands twice, in different letter case")
        lowered[name.lower()] = value
    return lowered
