"""What `kv_connector_extra_config` may say."""

import re
from dataclasses import dataclass, fields
from typing import Any, Self

from vllm.config import VllmConfig

import kvstore
from kvstore.engine.settings import check_settings
from kvstore.wire.address import DEFAULT_ADDRESS
from kvstore_vllm.groups import CacheGroups


@dataclass(frozen=True)
class Settings:
    """The operator's choices for one connector. docs/vllm.md explains each."""

    address: str = DEFAULT_ADDRESS
    transport: str = "auto"
    always_load: bool = False
    name: str = ""
    fp8: bool = False
    events: str = ""

    @classmethod
    def read(cls, given: dict[str, Any]) -> Self:
        kinds = {field.name: type(field.default) for field in fields(cls)}
        check_settings(given, kinds, "kv_connector_extra_config")
        return cls(**given)

    def replica_name(self, engine_id: str) -> str:
        """vLLM appends its rank to the id of each engine of a data-parallel server."""
        return self.name + "".join(re.findall(r"_dp\d+$", engine_id)) if self.name else engine_id

    def connect(self) -> kvstore.Client:
        return kvstore.connect(self.address, self.transport)


def reports_its_cache(config: VllmConfig, groups: CacheGroups) -> bool:
    """The tier lets go of what is reported as held, so only a replica that saves may report.

    A hybrid model's replica does not: vLLM drops a checkpoint and its chain at different times.
    """
    saves = config.kv_transfer_config.is_kv_producer
    return bool(config.cache_config.enable_prefix_caching and saves and groups.is_dense)
