"""Sums what the shards say of each model, for `kvstore status` and `top`."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from kvstore.base.token_causes import TokenCause
from kvstore.wire import shard_pb2 as pb


@dataclass(frozen=True)
class ModelUsage:
    """One model's space and hits. `name` is empty for blocks that were stored without one."""

    name: str
    bytes_by_tier: dict[str, int]
    # In the tier that has the most. None until a client has said how long its blocks are.
    stored_tokens: int | None
    prompt_tokens: int
    hit_tokens: int
    tokens_by_cause: dict[str, int]

    @property
    def hit_rate(self) -> float | None:
        return self.hit_tokens / self.prompt_tokens if self.prompt_tokens else None


def models_of(answer: pb.StatusReply) -> list[pb.ModelStatus]:
    return [model for part in answer.tenants or [answer] for model in part.models]


def usage_by_model(
    answers: Iterable[pb.StatusReply], of_ended_runs: Iterable[pb.ModelStatus] = ()
) -> list[ModelUsage]:
    """Lists the largest model first. Shards that have ended add their counts, but no space."""
    parts_by_tag = defaultdict[int, list[pb.ModelStatus]](list)
    size_bytes, pieces = (defaultdict[int, Counter[str]](Counter) for _ in range(2))
    for model in of_ended_runs:
        parts_by_tag[model.tag].append(model)
    for answer in answers:
        for totals, field in ((size_bytes, "payload_bytes"), (pieces, "pieces")):
            _add_space(totals, models_of(answer), field)
        for model in models_of(answer):
            parts_by_tag[model.tag].append(model)
    usages = [_usage(parts, size_bytes[tag], pieces[tag]) for tag, parts in parts_by_tag.items()]
    usages = [each for each in usages if each.bytes_by_tier or each.prompt_tokens]
    return sorted(usages, key=lambda each: (-sum(each.bytes_by_tier.values()), each.name))


def tokens_by_cause(counts: Iterable[dict[str, int]]) -> dict[str, int]:
    """Sums the counts, and lists hits before misses."""
    total = sum(map(Counter, counts), Counter[str]())
    return {cause.label: total[cause.label] for cause in TokenCause if total[cause.label]}


def _add_space(totals: dict[int, Counter[str]], models: list[pb.ModelStatus], field: str) -> None:
    in_backing = Counter[int]()
    for model in models:
        for space in model.space:
            if space.tier == "backing":
                in_backing[model.tag] += getattr(space, field)
            else:
                totals[model.tag][space.tier] += getattr(space, field)
    for tag, amount in in_backing.items():  # Each shard sees the whole of a backing store.
        totals[tag]["backing"] = max(totals[tag]["backing"], amount)


def _usage(
    parts: list[pb.ModelStatus], size_bytes: Counter[str], pieces: Counter[str]
) -> ModelUsage:
    stored_tokens = None
    if shape := next((each for each in parts if each.block_tokens), None):
        if shape.block_bytes:
            blocks = max(size_bytes.values(), default=0) / shape.block_bytes
        else:
            blocks = max(pieces.values(), default=0) / max(shape.parts, 1)
        stored_tokens = round(blocks * shape.block_tokens)
    return ModelUsage(
        name=max(each.name for each in parts),
        bytes_by_tier=dict(size_bytes),
        stored_tokens=stored_tokens,
        prompt_tokens=sum(each.prompt_tokens for each in parts),
        hit_tokens=sum(each.hit_tokens for each in parts),
        tokens_by_cause=tokens_by_cause(dict(each.tokens_by_cause) for each in parts),
    )
