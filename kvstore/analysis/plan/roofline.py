"""How long a replica takes. Matrices and attention each wait for arithmetic or for memory."""

from dataclasses import dataclass

from kvstore.analysis.plan.figures import Figures
from kvstore.analysis.plan.model import Model
from kvstore.base.units import format_size

MAX_DEVICES = 128


@dataclass(frozen=True)
class Work:
    """The arithmetic and memory traffic of one step. `Speeds` uses it for those of one second."""

    matrix_flops: float
    weight_bytes: float
    attention_flops: float
    kv_bytes: float


@dataclass(frozen=True)
class Speeds:
    """The rates that a `Replica` reaches with all of its devices, either rated or measured."""

    per_s: Work
    link_bytes_per_s: float
    latency_s: float


@dataclass(frozen=True)
class Step:
    """The predicted time of one prefill or decode step, which `Replica` returns for a plan."""

    batch: int
    seconds: float
    tokens_per_s: float
    flops_per_byte: float
    bound: str


@dataclass(frozen=True)
class Times:
    """The times to a prompt's first token, which `Replica` predicts for a plan.

    The prompt is either computed whole, or reloaded except for its last token.
    """

    tokens: int
    recompute_s: float
    reload_s: float
    speedup: float
    # Over a faster link reload wins. None where no link is fast enough.
    break_even_bytes_per_s: float | None


def prefill_work(model: Model, tokens: int, cached_tokens: int = 0) -> Work:
    pairs = sum(e.layers * (e.pairs(tokens) - e.pairs(cached_tokens)) for e in model.layers)
    return Work(
        (tokens - cached_tokens) * model.token_flops + model.head_flops,
        model.step_weight_bytes(tokens - cached_tokens),
        pairs * model.prefill_pair_flops,
        _seen_bytes(model, tokens),
    )


def decode_work(model: Model, tokens: int, batch: int = 1) -> Work:
    seen = batch * sum(each.layers * each.seen_tokens(tokens) for each in model.layers)
    return Work(
        batch * (model.token_flops + model.head_flops),
        model.step_weight_bytes(batch),
        seen * model.decode_pair_flops,
        batch * _seen_bytes(model, tokens),
    )


def _seen_bytes(model: Model, tokens: int) -> int:
    return sum(each.layers * each.seen_tokens(tokens) * each.kv_bytes for each in model.layers)


@dataclass(frozen=True)
class Layout:
    """How `lay_out` spreads a model over the devices of one replica, by tensor parallelism."""

    devices: int
    # Past the number of KV heads, several devices hold and load the same KV.
    kv_copies: int
    kv_room_tokens: int


def lay_out(model: Model, figures: Figures, tokens: int, devices: int | None) -> Layout:
    """Without `devices`, the least power of two that holds the weights and one prompt."""
    if devices and (model.heads % devices or _uneven(devices, model.kv_heads)):
        raise ValueError(
            f"{model.heads} heads and {model.kv_heads} KV heads do not split over {devices} devices"
        )
    powers = (1 << power for power in range(MAX_DEVICES.bit_length()))
    even = [n for n in powers if not (model.heads % n or _uneven(n, model.kv_heads))]
    for count in [devices] if devices else even:
        copies = max(count // model.kv_heads, 1)
        usable_bytes = int(count * figures.memory_bytes * figures.memory_share)
        room_tokens = (usable_bytes - model.weight_bytes) // (copies * model.kv_bytes_per_token)
        if room_tokens >= tokens:
            return Layout(count, copies, room_tokens)
    raise ValueError(
        f"{format_size(model.weight_bytes)} of weights and the "
        f"{format_size(copies * tokens * model.kv_bytes_per_token)} of KV for {tokens:,} tokens "
        f"do not fit the {format_size(usable_bytes)} that a replica of {count} can use"
    )


def _uneven(devices: int, kv_heads: int) -> bool:
    return max(devices, kv_heads) % min(devices, kv_heads) > 0


def rated_speeds(model: Model, figures: Figures, devices: int, link_bytes_per_s: float) -> Speeds:
    flops = devices * figures.compute_share * 1e12
    matrix_tflops = (model.fp8_weights and figures.fp8_tflops) or figures.tflops
    bandwidth = devices * figures.bandwidth_share * figures.memory_bytes_per_s
    per_s = Work(flops * matrix_tflops, bandwidth, flops * figures.tflops, bandwidth)
    return Speeds(per_s, link_bytes_per_s * figures.link_share, figures.latency_s)


@dataclass(frozen=True)
class Replica:
    """One engine on its devices. The planner asks it how long prefill, decode and reload take."""

    model: Model
    layout: Layout
    speeds: Speeds

    @property
    def loaded_bytes_per_token(self) -> int:
        return self.layout.kv_copies * self.model.kv_bytes_per_token

    def prefill(self, tokens: int, cached_tokens: int = 0) -> Step:
        work = prefill_work(self.model, tokens, cached_tokens)
        return self._step(work, 1, tokens - cached_tokens)

    def decode(self, tokens: int, batch: int = 1) -> Step:
        return self._step(decode_work(self.model, tokens, batch), batch, batch)

    def saved_s(self, tokens: int, local_tokens: int, found_tokens: int) -> float:
        """Of the devices' time, when the tier adds to what the replica has. They do not wait."""
        without, helped = (min(each, tokens - 1) for each in (local_tokens, found_tokens))
        return self.prefill(tokens, without).seconds - self.prefill(tokens, helped).seconds

    def times(self, tokens: int) -> Times:
        recompute_s, size_bytes = self.prefill(tokens).seconds, self.loaded_bytes_per_token
        size_bytes *= tokens - 1
        fixed_s = self.speeds.latency_s + self.decode(tokens).seconds
        reload_s = fixed_s + size_bytes / self.speeds.link_bytes_per_s
        break_even = size_bytes / (recompute_s - fixed_s) if recompute_s > fixed_s else None
        return Times(tokens, recompute_s, reload_s, recompute_s / reload_s, break_even)

    def _step(self, work: Work, batch: int, tokens: int) -> Step:
        per_s, kv_bytes = self.speeds.per_s, work.kv_bytes * self.layout.kv_copies
        parts = (
            (work.matrix_flops / per_s.matrix_flops, work.weight_bytes / per_s.weight_bytes),
            (work.attention_flops / per_s.attention_flops, kv_bytes / per_s.kv_bytes),
        )
        seconds = sum(map(max, parts))
        computing_s = sum(compute_s for compute_s, memory_s in parts if compute_s > memory_s)
        intensity = (work.matrix_flops + work.attention_flops) / (work.weight_bytes + kv_bytes)
        bound = "compute" if 2 * computing_s > seconds else "memory"
        return Step(batch, seconds, tokens / seconds, intensity, bound)
