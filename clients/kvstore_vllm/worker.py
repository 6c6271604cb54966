"""The connector's half in each of vLLM's workers, which moves the bytes of the scheduler's jobs."""

from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from kvstore.client import Client
from kvstore.engine.loader import Loader
from kvstore.engine.runs import Run, TransferResult
from kvstore.engine.saver import Saver, Saving
from kvstore.keys import part_keys
from kvstore_vllm.groups import CacheGroups
from kvstore_vllm.layout import GroupPages
from kvstore_vllm.loaded_weights import LoadedWeights
from kvstore_vllm.messages import Description, Load, Plan, RankLayout, Report, Save, Span

# How long a save may keep the engine's pages while it waits for room in staging.
HOLD_PAGES_S = 1.0
# How long a checkpoint waits for the block before it, if another worker is saving that.
_PARENT_WAIT_S = 1.0
# An idle engine spins through empty steps, and so takes the GIL and the cores from a load.
_IDLE_WAIT_S = 0.01
_REFUSED = TransferResult(0, shortfall="unavailable")


@dataclass
class EndedLoads:
    """What vLLM is told of loads. It can keep part of a failed load only in a dense model."""

    request_ids: set[str] = field(default_factory=set)
    failed_request_ids: set[str] = field(default_factory=set)
    failed_pages: set[int] = field(default_factory=set)


class WorkerSide:
    """Starts the jobs of each `Plan` in the background, and says in a `Report` which have ended.

    Only the worker's own thread calls it.
    """

    def __init__(
        self,
        client: Client,
        groups: CacheGroups,
        pages: dict[int, GroupPages],
        layout: RankLayout,
        weights: LoadedWeights,
        model: str,
        reported: bool,
    ) -> None:
        self._client = client
        self._is_dense = groups.is_dense
        self._pages = pages
        self._layout = layout
        self._weights = weights
        device = next((own.paged.device for own in pages.values()), torch.device("cpu"))
        formats = [own.format for own in pages.values()]
        piece_bytes = max((each.piece_bytes for each in formats), default=0)
        block_bytes = max((each.stored_bytes for each in formats), default=0)
        self._loader = Loader(client, device, piece_bytes, reported)
        self._saver = Saver(client, device, block_bytes, model, reported)
        self._loads: list[tuple[Load, Future[TransferResult]]] = []
        # A save holds the engine's pages until they are copied, and is then only sending.
        self._holding: list[tuple[Save, list[Saving]]] = []
        self._sending: list[tuple[Save, list[Saving]]] = []
        self._report = Report()

    def start(self, plan: Plan) -> None:
        self._loads += [(load, self._start_load(load)) for load in plan.loads]
        self._holding += [(save, self._start_save(save)) for save in plan.saves]
        if plan.describe:
            self._report.descriptions.append(Description(self._layout, self._weights.name()))
        if plan.idle and self._loads:
            wait([future for _, future in self._loads], _IDLE_WAIT_S, FIRST_COMPLETED)

    def take_ended_loads(self) -> EndedLoads:
        loads, self._loads = self._loads, []
        ended = EndedLoads()
        for load, future in loads:
            if not future.done():
                self._loads.append((load, future))
                continue
            result = future.result()
            if not result.shortfall:
                result = replace(result, blocks=load.blocks)
            elif self._is_dense:
                [span] = load.spans
                filled_pages = result.blocks * self._pages[span.group].group.block_pages
                ended.failed_pages.update(span.pages[max(filled_pages, span.skipped_pages) :])
            else:
                result = replace(result, blocks=0)
                ended.failed_request_ids.add(load.request_id)
            self._report.ended.append((load.job, result))
            ended.request_ids.add(load.request_id)
        return ended

    def take_report(self) -> Report | None:
        report, self._report = self._report, Report()
        holding, self._holding = self._holding, []
        for save, savings in holding:
            if all(saving.released.is_set() for saving in savings):
                report.released.append(save.job)
                self._sending.append((save, savings))
            else:
                self._holding.append((save, savings))
        sending, self._sending = self._sending, []
        for save, savings in sending:
            if all(saving.ended.done() for saving in savings):
                report.ended.append((save.job, self._outcome(save, savings)))
            else:
                self._sending.append((save, savings))
        report.weights_written = self._weights.take_news_of_write()
        return None if report == Report() else report

    def close(self) -> None:
        self._loader.close()
        self._saver.close()
        self._client.close()

    def _start_load(self, load: Load) -> Future[TransferResult]:
        if self._weights.written:
            return _ended(_REFUSED)
        # A pipeline stage may have no layer of a group.
        spans = [span for span in load.spans if span.group in self._pages]
        runs = [self._run(span, is_load=True) for span in spans]
        return self._loader.load(runs, load.allowance_s, load.after_engine)

    def _start_save(self, save: Save) -> list[Saving]:
        if self._weights.written:
            refused = Saving(ended=_ended(_REFUSED))
            refused.released.set()
            return [refused]
        saved = {index: own for index, own in self._pages.items() if own.layout.saves}
        chains = [own for own in saved.values() if own.group.kind == "full"]
        savings = []
        for span in (span for span in save.spans if span.group in saved):
            parent_wait_s = 0.0
            if saved[span.group].group.kind == "full":
                parent_part = saved[span.group].layout.parts[-1]
            elif chains:
                parent_part = chains[0].layout.parts[-1]
            else:
                parent_part, parent_wait_s = save.parent_part or "", _PARENT_WAIT_S
            parent = part_keys([save.parent], [parent_part])[0] if save.parent else None
            run = self._run(span, is_load=False)
            run = replace(run, parent=parent, ttl_s=save.ttl_s, age_s=save.age_s)
            savings.append(self._saver.save(run, HOLD_PAGES_S, parent_wait_s))
        return savings

    def _outcome(self, save: Save, savings: list[Saving]) -> TransferResult:
        results = [saving.ended.result() for saving in savings]
        if not (short := [result for result in results if result.shortfall]):
            return TransferResult(save.blocks)
        least = min(short, key=lambda result: result.blocks)
        return replace(least, blocks=min(least.blocks, save.blocks - 1))

    def _run(self, span: Span, is_load: bool) -> Run:
        own = self._pages[span.group]
        copy = own.paged.scatter if is_load else own.paged.gather
        table = own.paged.table(span.pages, span.skipped_pages)
        return Run(
            own.format,
            part_keys(span.keys, own.layout.parts),
            partial(copy, table),
            checkpoint=own.group.kind != "full",
            scatter_extents=partial(own.paged.scatter_extents, table),
        )


def _ended(result: TransferResult) -> Future[TransferResult]:
    future: Future[TransferResult] = Future()
    future.set_result(result)
    return future
