"""How long a replica takes. Matrices and attention each wait for arithmetic or for memory."""

from dataclasses import dataclass
from functools import cached_property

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

    The prompt is either computed whole, or reloaded except for its last token. A hybrid model
    computes all that follows its last checkpoint.
    """

    tokens: int
    recompute_s: float
    reload_s: float
    speedup: float
    # Over a faster link reload wins. None where no link is fast enough.
    break_even_bytes_per_s: float | None


def prefill_work(model: Model, tokens: int, cached_tokens: int = 0, devices: int = 1) -> Work:
    attention_flops = 0.0
    for each in model.layers:
        pairs = each.layers * (each.pairs(tokens) - each.pairs(cached_tokens)) / each.entry_tokens
        attention_flops += pairs * each.prefill_pair_flops
    return Work(
        (tokens - cached_tokens) * model.token_flops + model.head_flops,
        model.step_weight_bytes(tokens - cached_tokens),
        attention_flops,
        _seen_bytes(model, tokens, devices),
    )


def decode_work(model: Model, tokens: int, batch: int = 1, devices: int = 1) -> Work:
    attention_flops = sum(
        each.layers * each.seen_tokens(tokens) / each.entry_tokens * each.decode_pair_flops
        for each in model.layers
    )
    return Work(
        batch * (model.token_flops + model.head_flops),
        model.step_weight_bytes(batch),
        batch * attention_flops,
        batch * _seen_bytes(model, tokens, devices),
    )


def _seen_bytes(model: Model, tokens: int, devices: int) -> int:
    return sum(e.bytes_of(e.seen_tokens(tokens)) * e.copies(devices) for e in model.layers)


@dataclass(frozen=True)
class Layout:
    """How `lay_out` spreads a model over the devices of one replica, by tensor parallelism."""

    devices: int
    # Past the number of KV heads, several devices hold and load the same KV.
    kv_copies: int
    # For a hybrid model, this holds for prompts of the planned length.
    kv_room_tokens: int


def lay_out(model: Model, figures: Figures, tokens: int, devices: int | None) -> Layout:
    """Without `devices`, the least power of two that holds the weights and one prompt."""
    if devices and not _splits(model, devices):
        raise ValueError(
            f"{model.heads} heads and {model.kv_heads} KV heads do not split over {devices} devices"
        )
    powers = (1 << power for power in range(MAX_DEVICES.bit_length()))
    for count in [devices] if devices else [each for each in powers if _splits(model, each)]:
        usable_bytes = int(count * figures.memory_bytes * figures.memory_share)
        held_bytes = sum(e.bytes_of(e.held_tokens(tokens)) * e.copies(count) for e in model.layers)
        room_tokens = (usable_bytes - model.weight_bytes) * tokens // held_bytes
        if room_tokens >= tokens:
            return Layout(count, max(count // model.kv_heads, 1), room_tokens)
    raise ValueError(
        f"{format_size(model.weight_bytes)} of weights and the "
        f"{format_size(held_bytes)} of KV for {tokens:,} tokens "
        f"do not fit the {format_size(usable_bytes)} that a replica of {count} can use"
    )


def _splits(model: Model, devices: int) -> bool:
    """The KV heads of attention may be copied to several devices, and a state may not."""
    return model.heads % devices == 0 and all(
        each.kv_heads % devices == 0
        or (devices % each.kv_heads == 0 and each.attention != "recurrent")
        for each in model.layers
    )


def rated_speeds(model: Model, figures: Figures, devices: int, link_bytes_per_s: float) -> Speeds:
    flops = devices * figures.compute_share * 1e12
    fp8_s = model.fp8_share / (figures.fp8_tflops or figures.tflops)
    matrix_tflops = 1 / (fp8_s + (1 - model.fp8_share) / figures.tflops)
    bandwidth = devices * figures.bandwidth_share * figures.memory_bytes_per_s
    per_s = Work(flops * matrix_tflops, bandwidth, flops * figures.tflops, bandwidth)
    return Speeds(per_s, link_bytes_per_s, figures.latency_s)


@dataclass(frozen=True)
class Replica:
    """One engine on its devices. The planner asks it how long prefill, decode and reload take."""

    model: Model
    layout: Layout
    speeds: Speeds

    @cached_property
    def block_tokens(self) -> int:
        return self.model.block_tokens(self.layout.devices)

    def reusable_tokens(self, tokens: int) -> int:
        """A hybrid model can continue only at the end of a block."""
        return tokens - tokens % self.block_tokens if self.model.is_hybrid else tokens

    def checkpoint_bytes(self, tokens: int) -> int:
        """Returns the size of the checkpoint after so many tokens, which is 0 for a dense model."""
        kept = [each for each in self.model.layers if each.attention != "full"]
        return sum(e.bytes_of(e.stored_tokens(tokens, self.block_tokens)) for e in kept)

    def stored_bytes(self, tokens: int) -> int:
        """Returns what the tier holds of a prompt of this length, with its checkpoint."""
        tokens = self.reusable_tokens(tokens)
        return tokens * self.model.kv_bytes_per_token + self.checkpoint_bytes(tokens)

    def loaded_bytes(self, tokens: int, local_tokens: int = 0) -> int:
        """Returns what all devices together load, to continue after `tokens`."""
        total_bytes = 0
        for each in self.model.layers:
            moved_tokens = each.stored_tokens(tokens, self.block_tokens)
            moved_tokens -= local_tokens if each.attention == "full" else 0
            total_bytes += each.bytes_of(moved_tokens) * each.copies(self.layout.devices)
        return total_bytes

    def prefill(self, tokens: int, cached_tokens: int = 0) -> Step:
        work = prefill_work(self.model, tokens, cached_tokens, self.layout.devices)
        return self._step(work, 1, tokens - cached_tokens)

    def decode(self, tokens: int, batch: int = 1) -> Step:
        work = decode_work(self.model, tokens, batch, self.layout.devices)
        return self._step(work, batch, batch)

    def saved_s(self, tokens: int, local_tokens: int, found_tokens: int) -> float:
        """Of the devices' time, when the tier adds to what the replica has. They do not wait."""
        without, helped = (min(each, tokens - 1) for each in (local_tokens, found_tokens))
        return self.prefill(tokens, without).seconds - self.prefill(tokens, helped).seconds

    def times(self, tokens: int) -> Times:
        recompute_s, reused = self.prefill(tokens).seconds, self.reusable_tokens(tokens - 1)
        size_bytes = self.loaded_bytes(reused)
        rest = self.decode(tokens) if reused == tokens - 1 else self.prefill(tokens, reused)
        fixed_s = self.speeds.latency_s + rest.seconds
        reload_s = fixed_s + size_bytes / self.speeds.link_bytes_per_s
        break_even = size_bytes / (recompute_s - fixed_s) if recompute_s > fixed_s else None
        return Times(tokens, recompute_s, reload_s, recompute_s / reload_s, break_even)

    def _step(self, work: Work, batch: int, tokens: int) -> Step:
        per_s, kv_bytes = self.speeds.per_s, work.kv_bytes
        parts = (
            (work.matrix_flops / per_s.matrix_flops, work.weight_bytes / per_s.weight_bytes),
            (work.attention_flops / per_s.attention_flops, kv_bytes / per_s.kv_bytes),
        )
        seconds = sum(map(max, parts))
        computing_s = sum(compute_s for compute_s, memory_s in parts if compute_s > memory_s)
        intensity = (work.matrix_flops + work.attention_flops) / (work.weight_bytes + kv_bytes)
        bound = "compute" if 2 * computing_s > seconds else "memory"
        return Step(batch, seconds, tokens / seconds, intensity, bound)
