"""Which loads must wait for the work that the engine has queued on its GPU."""

from collections import deque

from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput

from kvstore_vllm.messages import Load


class QueuedWrites:
    """Knows whether a step that may still be running can touch a load's pages.

    For a KV consumer, vLLM frees no page while a forward pass in flight uses it. That leaves the
    pages that it zeroes or copies before a step, and a draft model's pass, which may still run
    after the step's output has arrived. Only the scheduler's thread calls this.
    """

    def __init__(self, config: VllmConfig, is_kv_consumer: bool) -> None:
        self._always = not is_kv_consumer or config.speculative_config is not None
        self._pages_by_step: deque[set[int]] = deque(maxlen=config.max_concurrent_batches + 1)

    def note_step(self, step: SchedulerOutput) -> None:
        pages = set(step.new_block_ids_to_zero or ())
        for copy in step.kv_cache_block_copies or ():
            pages.update((copy.src_block_id, copy.dst_block_id))
        # A step without tokens is not waited for, so it says nothing of those before it.
        if step.total_num_scheduled_tokens or not self._pages_by_step:
            self._pages_by_step.append(pages)
        else:
            self._pages_by_step[-1] |= pages

    def may_touch(self, load: Load) -> bool:
        return self._always or any(
            not pages.isdisjoint(span.pages[span.skipped_pages :])
            for pages in filter(None, self._pages_by_step)
            for span in load.spans
        )
