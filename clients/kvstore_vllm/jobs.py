"""The scheduler's record of loads and saves under way, and of the pages that saves hold."""

from collections.abc import Callable
from dataclasses import dataclass, field

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import KVCacheBlock

from kvstore.engine.runs import TransferResult
from kvstore_vllm.messages import Load, Plan, Report, Save

Release = Callable[[list[KVCacheBlock]], None]
OnEnd = Callable[[TransferResult], None]


@dataclass
class _Job:
    """A load or save that some workers have yet to answer."""

    on_end: OnEnd
    held: list[KVCacheBlock]
    release: Release
    releases: int = 0
    answers: list[TransferResult] = field(default_factory=list)


class Jobs:
    """Collects jobs into plans, and ends each job once every worker has answered it.

    A job has moved as many blocks as the worker that moved the fewest.
    """

    def __init__(self, pool: BlockPool, workers: int) -> None:
        self._pool = pool
        self._workers = workers
        # The number that the next job gets.
        self.opened = 0
        self._open: dict[int, _Job] = {}
        self._plan, self._next_plan = Plan(), Plan()

    def __len__(self) -> int:
        return len(self._open)

    @property
    def holds_pages(self) -> bool:
        return any(job.held for job in self._open.values())

    def open(self, on_end: OnEnd, held: list[KVCacheBlock], release: Release | None = None) -> int:
        """The `held` pages are not reused, whatever becomes of their request."""
        self._pool.touch(held)
        self._open[self.opened] = _Job(on_end, held, release or self._free)
        self.opened += 1
        return self.opened - 1

    def have_ended(self, count: int) -> bool:
        """Whether the first `count` jobs have."""
        return next(iter(self._open), count) >= count

    def send_load(self, load: Load) -> None:
        self._plan.loads.append(load)

    def send_save(self, save: Save, after_this_step: bool) -> None:
        """A worker starts a plan's jobs before its step, so that step's pages wait for the next."""
        (self._next_plan if after_this_step else self._plan).saves.append(save)

    def take_plan(self) -> Plan:
        plan, self._plan, self._next_plan = self._plan, self._next_plan, Plan()
        return plan

    def settle(self, report: Report) -> None:
        for job in map(self._open.__getitem__, report.released):
            job.releases += 1
            if job.releases == self._workers:
                held, job.held = job.held, []
                job.release(held)
        for number, result in report.ended:
            (answers := self._open[number].answers).append(result)
            if len(answers) == self._workers:
                least = min(answers, key=lambda answer: answer.blocks)
                seconds = max(answer.seconds for answer in answers)
                ended = TransferResult(least.blocks, seconds, least.shortfall)
                self._open.pop(number).on_end(ended)

    def _free(self, pages: list[KVCacheBlock]) -> None:
        self._pool.free_blocks(reversed(pages))
