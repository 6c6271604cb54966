"""The connector's half in vLLM's scheduler, which follows each request from arrival to finish."""

import itertools
import time
from collections import deque
from dataclasses import dataclass, replace
from typing import Any

from vllm.config import KVTransferConfig, VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, RequestStatus

import kvstore
from kvstore.engine import probes
from kvstore.engine.cost_model import LoadCostModel
from kvstore_vllm.accounts import Account, Admission, add_span, labelled
from kvstore_vllm.checkpoint_saves import CheckpointSaves
from kvstore_vllm.checkpoints import Checkpoints
from kvstore_vllm.context import Context
from kvstore_vllm.groups import CacheGroups
from kvstore_vllm.jobs import Jobs
from kvstore_vllm.loads import LoadPlanner, LoadProgress
from kvstore_vllm.lookups import Lookups, Prefix
from kvstore_vllm.messages import Plan, Report
from kvstore_vllm.metrics import Counts
from kvstore_vllm.pins import Pins
from kvstore_vllm.queued_writes import QueuedWrites
from kvstore_vllm.request_state import RequestState
from kvstore_vllm.saves import ChainSaves
from kvstore_vllm.settings import Settings, reports_its_cache
from kvstore_vllm.sharing import KeySpace, Sharing
from kvstore_vllm.tier_events import TierEvents

# The head of the queue looks again now and then: others may have stored its prefix meanwhile.
_REFRESHED_REQUESTS = 8
_REFRESH_S = 0.1
# How often the tier is told of the engine's speed and queue, for routers.
_PACE_S = 0.02


@dataclass(eq=False)
class _Followed:
    """One unfinished request."""

    state: RequestState
    # None while the request goes without the tier.
    load: LoadProgress | None = None
    # When it began to wait for the pages that it will overwrite to be saved.
    waits_for_room_since: float | None = None
    is_pinned: bool = False
    # What the engine's own cache supplies, until `admission` has it.
    local_tokens: int = 0
    admission: Admission | None = None


@dataclass(frozen=True)
class _Planners:
    """What plans loads and saves in one key space. `replica` reports this engine to the tier."""

    space: KeySpace
    loads: LoadPlanner
    saves: ChainSaves | CheckpointSaves
    replica: kvstore.Replica


class SchedulerSide:
    """Passes each request to the planners of loads and saves, and their jobs on to the workers.

    Only the scheduler's thread calls it. No running request ever waits for the tier.
    """

    def __init__(
        self, config: VllmConfig, groups: CacheGroups, settings: Settings, outer: KVTransferConfig
    ) -> None:
        """`outer` is the configuration that vLLM goes by: a `MultiConnector`'s, or else ours."""
        self._config = config
        self._groups = groups
        self._has_siblings = len(outer.kv_connector_extra_config.get("connectors", ())) > 1
        self._queued_writes = QueuedWrites(config, outer.is_kv_consumer)
        self._replica_name = settings.replica_name(config.kv_transfer_config.engine_id)
        self._events_address = settings.events
        self._client = settings.connect()
        self._costs = LoadCostModel(settings.always_load)
        self._counts = Counts({})
        self._planners: _Planners | None = None
        self._lookups: Lookups | None = None
        self._requests: dict[str, _Followed] = {}
        # Of those, the ones that vLLM has not yet given pages.
        self._waiting: dict[str, _Followed] = {}
        self._queued_tokens = 0
        self._prefill_steps: deque[int] = deque(maxlen=config.max_concurrent_batches)
        self._planned_at = self._paced_at = 0.0

    def bind(self, manager: KVCacheManager) -> None:
        self._manager = manager
        self._jobs = Jobs(manager.block_pool, self._config.parallel_config.world_size)
        self._checkpoints = Checkpoints(self._groups, manager)
        self._events = TierEvents(
            self._events_address, self._config, self._groups, manager, self._checkpoints
        )
        self._lookups = Lookups(self._config, self._client, self._groups, self._checkpoints)
        self._pins = Pins(self._client, self._groups, self._lookups, self._jobs, self._counts)
        self._sharing = Sharing(self._config, self._groups, manager, self._change_key_space)

    @property
    def busy(self) -> bool:
        """Whether vLLM must go on with empty steps, which carry plans and reports."""
        saving = self._planners is not None and self._planners.saves.busy
        return saving or len(self._jobs) + len(self._pins) > 0 or self._sharing.is_asking

    @property
    def holds_pages(self) -> bool:
        return self._jobs.holds_pages

    def arrive(self, request: Request) -> None:
        roles = self._config.kv_transfer_config
        state = RequestState.of(
            request, roles.is_kv_consumer, roles.is_kv_producer, self._has_siblings
        )
        self._requests[request.request_id] = self._waiting[request.request_id] = _Followed(state)
        self._queued_tokens += request.num_prompt_tokens
        for cause in state.hints.ignored:
            self._counts.add("ignored_hints", cause=cause)
        for name in state.hints.released:
            self._pins.release(name)
        self._begin_lookup(self._requests[request.request_id])

    def tokens_to_load(self, request: Request, local_tokens: int) -> int | None:
        """None while the request should wait: for the tier's answer, or for pages to be saved."""
        self._sharing.resolve_doubt()
        if self._sharing.is_asking:
            return None
        followed = self._requests[request.request_id]
        followed.local_tokens = local_tokens
        self._begin_lookup(followed)
        if not (planners := self._planners) or not (load := followed.load):
            return 0
        engine_is_idle = len(self._waiting) == len(self._requests)
        if (tokens := planners.loads.choose(load, local_tokens, engine_is_idle)) is None:
            return None
        step_tokens = self._config.scheduler_config.max_num_batched_tokens
        taken_tokens = tokens or min(request.num_tokens - local_tokens, step_tokens)
        has_room = planners.saves.make_room(taken_tokens, self._queued_tokens)
        if not has_room and self._waits_for_room(followed, taken_tokens):
            return None
        if followed.state.may_save:
            planners.saves.prepare(load.prefix, local_tokens + tokens)
        return tokens

    def admit(self, request: Request, load_tokens: int) -> None:
        """vLLM has given the request pages. It calls this again after a load or a preemption."""
        followed = self._requests[request.request_id]
        first_time = self._waiting.pop(request.request_id, None) is not None
        followed.waits_for_room_since = None
        if (planners := self._planners) and (load := followed.load):
            if followed.state.may_save:
                planners.saves.admit(load.prefix, load.local_tokens, load_tokens)
            admission = planners.loads.admit(load, load_tokens)
        else:
            admission = Admission(followed.local_tokens)
            if first_time and followed.state.may_load:
                self._counts.add("fallbacks", cause="unshared")
        followed.admission = followed.admission or admission

    def plan(self, step: SchedulerOutput) -> Plan:
        prefilling = False
        for request_id, step_tokens in step.num_scheduled_tokens.items():
            followed = self._requests[request_id]
            request = followed.state.request
            prefilling |= request.num_computed_tokens < request.num_prompt_tokens
            # A checkpoint is planned before its step has run, and a sibling's load may yet fail.
            unsure = step.has_sync_kv_loads and self._groups.checkpointed
            if self._planners and followed.load and followed.state.may_save and not unsure:
                self._planners.saves.advance(followed.load.prefix, step_tokens)
                # A long answer would give the tier time to evict the prompt.
                if (
                    followed.state.hints.pins
                    and request.num_output_tokens
                    and not followed.is_pinned
                ):
                    followed.is_pinned = True
                    self._pins.pin(followed.load.prefix, is_final=False)
        self._time_step(step.total_num_scheduled_tokens if prefilling else 0)
        self._refresh_lookups()
        if self._planned_at - self._paced_at > _PACE_S:
            self._report_pace()
        if self._planners:
            self._planners.saves.end_step(self._queued_tokens)
        self._pins.end_step()

        plan = self._jobs.take_plan()
        self._queued_writes.note_step(step)
        plan.loads = [
            replace(load, after_engine=self._queued_writes.may_touch(load)) for load in plan.loads
        ]
        plan.describe = self._sharing.take_question()
        plan.idle = not step.num_scheduled_tokens and all(
            followed.state.request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
            for followed in self._requests.values()
        )
        return plan

    def settle(self, report: Report) -> None:
        self._jobs.settle(report)
        self._sharing.settle(report)

    def finish(self, request: Request) -> dict[str, Any] | None:
        """Returns the `kv_transfer_params` of the answer, for a proxy or for `kvstore verify`."""
        self._waiting.pop(request.request_id, None)
        if (followed := self._requests.pop(request.request_id, None)) is None:
            return None
        state, load, on_its_way = followed.state, followed.load, False
        if self._planners and self._lookups and load:
            self._lookups.end(load.prefix)
            on_its_way = self._planners.saves.finish(load.prefix) and state.may_save
            on_its_way &= bool(load.prefix.chain and self._client.transport)
            if (max_tokens := state.hints.max_tokens) is not None:
                on_its_way &= max_tokens >= request.num_prompt_tokens
            if state.hints.pins:
                self._pins.pin(load.prefix, is_final=True)
            self._events.note_finished(load.prefix)
        if not self._requests:
            self._report_pace()

        answer: dict[str, Any] = {}
        if followed.admission:
            account = self._account(followed, followed.admission)
            if state.wants_account:
                answer["kvstore_account"] = labelled(account)
        if state.hands_over:
            answer["do_remote_prefill"] = on_its_way
        if state.probe:
            answer[probes.LOADED_TOKENS] = load.loaded_tokens if load else 0
            answer[probes.BLOCK_TOKENS] = self._groups.block_tokens
        return answer or None

    def doubt_weights(self) -> None:
        self._sharing.doubt()

    def take_counts(self) -> Counts:
        counts = Counts(self._counts.data)
        self._counts.reset()
        return counts

    def close(self) -> None:
        if self._lookups:
            self._lookups.close()
            self._pins.close()
            self._events.close()
        if self._planners:
            self._planners.replica.close()
        self._client.close()

    def _account(self, followed: _Followed, admission: Admission) -> Account:
        """Tells the metrics, the tier and any tracer of a finished request's tokens."""
        request, prompt_tokens = followed.state.request, followed.state.request.num_prompt_tokens
        if followed.load and not admission.found:
            # A lookup that came too late still says which of the tokens were new.
            admission.found = followed.load.prefix.found
        if planners := self._planners:
            account = planners.loads.account(request, admission)
            keys, checkpoint_bytes, engine_blocks = [], 0, 0
            if load := followed.load:
                keys = load.prefix.storable_keys()
                checkpoint_bytes = planners.loads.checkpoint_bytes(load.prefix, len(keys))
            if self._config.cache_config.enable_prefix_caching and not self._groups.checkpointed:
                block_pages = sum(group.block_pages for group in self._groups.chained)
                engine_blocks = self._manager.block_pool.num_gpu_blocks // block_pages
            planners.replica.account(
                keys,
                account,
                answer_tokens=request.num_output_tokens,
                engine_blocks=engine_blocks,
                checkpoint_bytes=checkpoint_bytes,
            )
        else:
            account = admission.account(prompt_tokens, self._groups.block_tokens, prompt_tokens)
        for label, tokens in labelled(account).items():
            self._counts.add("prompt_tokens", tokens, label)
        if self._config.observability_config.otlp_traces_endpoint:
            add_span(request, admission, account, self._replica_name)
        return account

    def _change_key_space(self) -> None:
        """A request that is running goes without the tier from here on."""
        if self._planners:
            self._planners.saves.close()
            self._planners.replica.close()
        space = self._events.space = self._sharing.space
        self._planners = self._new_planners(space) if space else None
        for followed in self._requests.values():
            followed.load = None
        for followed in self._waiting.values():
            self._begin_lookup(followed)

    def _new_planners(self, space: KeySpace) -> _Planners:
        assert self._lookups
        config, groups = self._config, self._groups
        served = config.model_config.served_model_name
        context = Context(
            config, groups, self._manager, self._checkpoints, self._jobs, self._counts, space
        )
        replica = self._client.replica(
            self._replica_name,
            space.namespace,
            space.parts(groups.chained),
            block_bytes=context.block_bytes,
            model=config.model_config.model,
            served_names=[served] if isinstance(served, str) else served or (),
        )
        saves: ChainSaves | CheckpointSaves
        if groups.checkpointed:
            saves = CheckpointSaves(context, self._events.note_saved)
        else:
            saves = ChainSaves(context, replica if reports_its_cache(config, groups) else None)
        loads = LoadPlanner(context, self._client, self._lookups, self._costs)
        return _Planners(space, loads, saves, replica)

    def _begin_lookup(self, followed: _Followed) -> None:
        if self._planners and self._lookups and not followed.load:
            tracker = self._planners.saves.tracker
            prefix = Prefix(
                followed.state, self._planners.space, () if tracker is None else tracker
            )
            followed.load = LoadProgress(prefix, followed.state.request.num_preemptions)
            self._lookups.look_up(prefix)

    def _refresh_lookups(self) -> None:
        for followed in itertools.islice(self._waiting.values(), _REFRESHED_REQUESTS):
            if self._lookups and followed.load:
                prefix = followed.load.prefix
                is_old = self._planned_at - prefix.looked_up_at > _REFRESH_S
                if prefix.chain and prefix.found and is_old:
                    self._lookups.look_up(prefix)

    def _waits_for_room(self, followed: _Followed, tokens: int) -> bool:
        now = time.monotonic()
        followed.waits_for_room_since = followed.waits_for_room_since or now
        max_wait_s = self._costs.max_room_wait_s(tokens)
        if now - followed.waits_for_room_since < max_wait_s:
            return True
        self._costs.note_wait_for_room(max_wait_s)
        return False

    def _report_pace(self) -> None:
        self._paced_at = time.monotonic()
        requests = (followed.state.request for followed in self._requests.values())
        self._queued_tokens = sum(
            max(request.num_prompt_tokens - request.num_computed_tokens, 0) for request in requests
        )
        if self._planners:
            self._planners.replica.pace(*self._costs.speeds(), self._queued_tokens)

    def _time_step(self, prefill_tokens: int) -> None:
        """With n steps in flight, the scheduler plans one as the nth before it ends."""
        now, steps = time.monotonic(), self._prefill_steps
        if len(steps) == steps.maxlen and steps[0]:
            self._costs.note_prefill(steps[0], now - self._planned_at)
        steps.append(prefill_tokens)
        self._planned_at = now
