"""vLLM's hooks, each passed on to the scheduler's side or to a worker's."""

from contextlib import suppress
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request
from vllm.v1.worker.worker_base import WorkerBase

from kvstore_vllm.groups import CacheGroups
from kvstore_vllm.internals import calling_instance
from kvstore_vllm.layout import RankCache
from kvstore_vllm.loaded_weights import LoadedWeights
from kvstore_vllm.messages import Plan, Report
from kvstore_vllm.metrics import Counts, Metrics
from kvstore_vllm.refusals import refuse_by_config
from kvstore_vllm.scheduler import SchedulerSide
from kvstore_vllm.settings import Settings, reports_its_cache
from kvstore_vllm.worker import WorkerSide


class KVStoreConnector(KVConnectorBase_V1, SupportsHMA):
    """The class that vLLM loads. It makes one instance in its scheduler and one in each worker."""

    _scheduler: SchedulerSide
    _worker: WorkerSide

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        refuse_by_config(vllm_config)
        self._groups = CacheGroups(vllm_config, kv_cache_config)
        self._settings = Settings.read(vllm_config.kv_transfer_config.kv_connector_extra_config)
        self._sides: list[SchedulerSide | WorkerSide] = []
        self._weights: LoadedWeights | None = None
        self._failed_pages: set[int] = set()
        if role == KVConnectorRole.SCHEDULER:
            outer = (calling_instance(MultiConnector) or self)._kv_transfer_config
            # A cache must never fail a request. The scheduler reads this after it has made us.
            outer.kv_load_failure_policy = "recompute"
            self._scheduler = SchedulerSide(vllm_config, self._groups, self._settings, outer)
            self._sides.append(self._scheduler)

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: VllmConfig) -> None:
        """Any layout will do. vLLM calls this early, so it is the place to refuse a model."""
        refuse_by_config(vllm_config)

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @property
    def supports_transfer_polling(self) -> bool:
        """From 0.35, vLLM then asks a worker between steps which loads have ended."""
        return True

    def shutdown(self) -> None:
        while self._sides:
            self._sides.pop().close()

    # In the scheduler

    def bind_kv_cache_manager(self, kv_cache_manager: KVCacheManager) -> None:
        self._scheduler.bind(kv_cache_manager)

    def set_xfer_handshake_metadata_pp_aware(self, metadata: object) -> None:
        """A sibling's handshake is none of ours. vLLM's default would refuse pipeline stages."""

    def on_new_request(self, request: Request) -> None:
        self._scheduler.arrive(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.tokens_to_load(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        self._scheduler.admit(request, num_external_tokens)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Plan:
        return self._scheduler.plan(scheduler_output)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        if report := connector_output.kv_connector_worker_meta:
            self._scheduler.settle(report)

    def request_finished(
        self, request: Request, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        return False, self._scheduler.finish(request)

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        return False, self._scheduler.finish(request)

    def has_pending_push_work(self) -> bool:
        return self._scheduler.busy

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.holds_pages

    def reset_cache(self) -> bool:
        self._scheduler.doubt_weights()
        return True

    def get_kv_connector_stats(self) -> Counts | None:
        return self._scheduler.take_counts() if self.role == KVConnectorRole.SCHEDULER else None

    # In a worker

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        config, groups = self._vllm_config, self._groups
        vllm_worker = calling_instance(WorkerBase)
        model = vllm_worker.get_model() if vllm_worker else None
        rank = get_tensor_model_parallel_rank()
        cache = RankCache(config, self._kv_cache_config, kv_caches, rank, model)
        pages = cache.pages_by_group(groups, self._settings.fp8)
        self._weights = self._weights or LoadedWeights(config, vllm_worker)
        self.shutdown()
        self._worker = WorkerSide(
            self._settings.connect(),
            groups,
            pages,
            cache.layout(pages),
            self._weights,
            model=config.model_config.model,
            reported=reports_its_cache(config, groups),
        )
        self._sides.append(self._worker)

    def bind_connector_metadata(self, connector_metadata: Plan) -> None:
        """Jobs start here, before the forward pass: `start_load_kv` comes only after it."""
        super().bind_connector_metadata(connector_metadata)
        self._worker.start(connector_metadata)

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        ended = self._worker.take_ended_loads()
        self._failed_pages |= ended.failed_pages
        return KVConnectorTransferResults(
            finished_recving=ended.request_ids, failed_recving=ended.failed_request_ids
        )

    def get_block_ids_with_load_errors(self) -> set[int]:
        failed, self._failed_pages = self._failed_pages, set()
        return failed

    def build_connector_worker_meta(self) -> Report | None:
        return self._worker.take_report()

    def start_load_kv(self, forward_context: object, **kwargs: object) -> None:
        pass

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(self, *arguments: object, **named: object) -> None:
        pass

    def wait_for_save(self) -> None:
        pass

    # In the API server

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Counts:
        return Counts(dict(data or {}))

    @classmethod
    def build_prom_metrics(cls, *arguments: Any) -> Metrics:
        return Metrics(*arguments)


# A `MultiConnector` finds its children's statistics only by their registered names.
with suppress(ValueError):  # An operator's plugin has registered it already.
    KVConnectorFactory.register_connector("KVStoreConnector", __name__, "KVStoreConnector")
