"""Decides under which keys an engine shares: at start, after a reset, and with new weights."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheManager

import kvstore
from kvstore.base.limits import MAX_KEYS_PER_CALL
from kvstore.engine.weights import WeightsChangedError
from kvstore_vllm import identity
from kvstore_vllm.groups import CacheGroups, Group
from kvstore_vllm.internals import intercept
from kvstore_vllm.messages import AS_STARTED, Description, GroupLayout, Report
from kvstore_vllm.refusals import reason_not_to_share

_log = logging.getLogger("kvstore.vllm")


@dataclass(frozen=True, eq=False)
class KeySpace:
    """The namespace of an engine's keys, and the parts that all of its workers store."""

    namespace: kvstore.Namespace
    layouts: dict[int, list[GroupLayout]]

    def parts(self, groups: list[Group]) -> list[str]:
        return [part for g in groups for layout in self.layouts[g.index] for part in layout.parts]

    def block_bytes(self, group_index: int) -> int:
        return sum(layout.block_bytes for layout in self.layouts[group_index])

    def most_blocks(self, groups: list[Group]) -> int:
        """The longest chain that one lookup can ask about."""
        return MAX_KEYS_PER_CALL // max(len(self.parts(groups)), 1)


class Sharing:
    """Holds the engine's `KeySpace`, which is None whenever its weights are in doubt.

    A doubt is settled by asking the workers which weights they hold. KV that was computed before a
    change of weights must not be stored or extended after it, so after a change the engine shares
    again only once it holds no KV. Only the scheduler's thread calls this class.
    """

    def __init__(
        self,
        config: VllmConfig,
        groups: CacheGroups,
        manager: KVCacheManager,
        on_change: Callable[[], None],
    ) -> None:
        self.space: KeySpace | None = None
        self._groups = groups
        self._pool = manager.block_pool
        self._workers: int = config.parallel_config.world_size
        self._on_change = on_change
        self._unnamed = identity.namespace(config, groups.block_tokens)
        self._started_revision: str | None = None
        try:
            self._started_revision = identity.revision(config, identity.started_ns(config))
        except WeightsChangedError as error:
            _warn(str(error))
        self._revision = self._started_revision
        if reason := reason_not_to_share(config):
            _warn(reason)
        self._never = bool(reason)
        self._in_doubt = self._changed = False
        self._must_ask = self.is_asking = not self._never
        self._answers: list[Description] = []
        intercept(manager, "reset_prefix_cache", self._reset_prefix_cache)

    def doubt(self) -> None:
        """The weights may have changed, or be about to."""
        self._in_doubt = not self._never
        self._set(None)

    def resolve_doubt(self) -> None:
        """For when a request is about to run, because only then is the engine surely awake."""
        if self._in_doubt and not self.is_asking and (not self._changed or self._holds_no_kv()):
            self._in_doubt, self._must_ask, self.is_asking = False, True, True

    def take_question(self) -> bool:
        """Whether the next plan asks the workers to describe themselves."""
        must_ask, self._must_ask = self._must_ask, False
        return must_ask

    def settle(self, report: Report) -> None:
        if report.weights_written:
            self._changed = True
            # Steps run in order, so an answer that is still to come will cover this write.
            if not self.is_asking:
                self.doubt()
                self._warn_if_kv_is_stale()
        self._answers += report.descriptions
        if len(self._answers) == self._workers:
            answers, self._answers, self.is_asking = self._answers, [], False
            self._adopt(sorted(answers, key=lambda answer: answer.layout.order))

    def _adopt(self, answers: list[Description]) -> None:
        revision = self._name(answers)
        self._changed |= revision != self._revision
        self._revision = revision
        if self._warn_if_kv_is_stale():
            self._in_doubt = True
        if self._in_doubt:
            return
        self._changed = False
        if revision is None:
            _warn("it cannot tell which weights it holds")
            return
        layouts: dict[int, list[GroupLayout]] = {group.index: [] for group in self._groups.stored}
        for answer in answers:
            for index, layout in answer.layout.groups.items():
                if layout.saves:
                    layouts[index].append(layout)
        self._set(KeySpace(replace(self._unnamed, revision=revision), layouts))

    def _name(self, answers: list[Description]) -> str | None:
        names = [answer.weights for answer in answers if answer.weights]
        if len(names) < len(answers):
            return None
        if len(set(names)) == 1 and not names[0].checksum:
            return self._started_revision if names[0] == AS_STARTED else names[0].revision
        # A worker whose weights are as they started contributes the name of those.
        each = [name.checksum or name.revision or self._started_revision for name in names]
        return "memory@" + sha256(repr(each).encode()).hexdigest() if all(each) else None

    def _warn_if_kv_is_stale(self) -> bool:
        if stale := self._changed and not self._holds_no_kv():
            _warn("its weights were replaced, and its prefix cache has not been reset since")
        return stale

    def _holds_no_kv(self) -> bool:
        unused = self._pool.get_num_free_blocks() == self._pool.num_gpu_blocks - 1
        return bool(unused and not len(self._pool.cached_block_hash_to_block))

    def _reset_prefix_cache(self, reset: Callable[..., bool], *arguments: Any) -> bool:
        if succeeded := reset(*arguments):
            self.doubt()
        return succeeded

    def _set(self, space: KeySpace | None) -> None:
        if space is not self.space:
            self.space = space
            self._on_change()


def _warn(reason: str) -> None:
    _log.warning("kvstore: this engine is not sharing KV, because %s", reason)
