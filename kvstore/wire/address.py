"""HOST:PORT, parsed in one place."""

import re
from typing import NamedTuple, Self

DEFAULT_ADDRESS = "127.0.0.1:7400"
# Given an empty or overlong label, the resolver raises something other than OSError.
_NAME = r"(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?"
_IPV6 = r"\w{0,4}:[\w:]{1,40}(?:\.\d{1,3}){0,3}(?:%\w{1,15}(?:\.\w{1,15})?)?"
_ADDRESS = re.compile(rf"(?:\[({_IPV6}|{_NAME})\]|({_NAME})):(\d{{1,5}})", re.ASCII)


class Address(NamedTuple):
    """A host and a port, as given on the command line, to `connect`, or by another shard."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _ADDRESS.fullmatch(text.strip())
        if not match or int(match[3]) > 65535:
            raise ValueError(
                f"{text!r} is not HOST:PORT: write it like {DEFAULT_ADDRESS} or [::1]:7400, "
                "with a port of at most 65535"
            )
        return cls(match[1] or match[2], int(match[3]))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
