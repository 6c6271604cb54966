"""Checks what an engine's configuration hands to a connector."""

from collections.abc import Mapping


def check_settings(given: Mapping[str, object], kinds: Mapping[str, type], where: str) -> None:
    for name, value in given.items():
        if name not in kinds:
            raise ValueError(f"{where} has {name!r}, but kvstore knows only {', '.join(kinds)}")
        if not isinstance(value, kinds[name]):
            raise ValueError(f"{name} in {where} must be a {kinds[name].__name__}, not {value!r}")
