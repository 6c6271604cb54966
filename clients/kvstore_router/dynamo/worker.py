"""What `--worker` says of one worker."""

from dataclasses import dataclass, fields
from typing import Self


@dataclass(frozen=True)
class Worker:
    """A vLLM worker's name, its ZMQ endpoints, and those on which the bridge republishes."""

    name: str
    events: str
    replay: str | None = None
    publish: str | None = None
    publish_replay: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        known = [field.name.replace("_", "-") for field in fields(cls)]
        given: dict[str, str] = {}
        for item in text.split(","):
            key, _, value = map(str.strip, item.partition("="))
            if key not in known or not value or key in given:
                raise ValueError(
                    f"{item!r} is not KEY=VALUE with a new key among {', '.join(known)}"
                )
            if key != "name" and not value.startswith(("tcp://", "ipc://")):
                raise ValueError(f"{key} must be tcp://HOST:PORT or ipc://PATH, not {value!r}")
            given[key] = value
        if not {"name", "events"} <= given.keys():
            raise ValueError(f"{text!r} needs name=REPLICA and events=ENDPOINT")
        if "publish-replay" in given and "publish" not in given:
            raise ValueError(f"{text!r} has publish-replay and no publish")
        return cls(**{key.replace("-", "_"): value for key, value in given.items()})
