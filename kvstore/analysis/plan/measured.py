"""This machine's speeds from the timings of one prompt, and how well they foretell others."""

from dataclasses import dataclass
from typing import NamedTuple

from kvstore.analysis.plan.model import Model
from kvstore.analysis.plan.roofline import Replica, Speeds, Work, decode_work, prefill_work

# Timed prompts are whole blocks of this many tokens, and one token more.
BLOCK_TOKENS = 16


class Timing(NamedTuple):
    """The measured times to one prompt's first token, which `calibrate` and `compare` read.

    The parts that grow at different rates with the prompt's length are timed separately.
    """

    recompute_s: float
    prefill_attention_s: float
    prefill_rest_s: float
    reload_s: float
    load_s: float
    step_attention_s: float
    step_rest_s: float
    # Of a load that makes as many calls and moves next to nothing.
    latency_s: float


@dataclass(frozen=True)
class Measurement:
    """The timings that a `Machine` took of one model, for `make_plan` to calibrate on."""

    device: str
    transport: str | None
    kv_bytes_per_token: int
    # By the prompt's tokens. Only the first is calibrated on.
    timings: dict[int, Timing]


@dataclass(frozen=True)
class Comparison:
    """The predicted and measured times of one prompt, as `compare` returns them for a plan.

    An error is the prediction divided by the measurement, minus one.
    """

    tokens: int
    recompute_s: float
    predicted_recompute_s: float
    recompute_error: float
    reload_s: float
    predicted_reload_s: float
    reload_error: float


def calibrate(model: Model, tokens: int, timing: Timing) -> Speeds:
    """A prefill shows the speed of arithmetic, and the one step after a load that of memory."""
    prefill, step = prefill_work(model, tokens), decode_work(model, tokens)
    per_s = Work(
        prefill.matrix_flops / timing.prefill_rest_s,
        step.weight_bytes / timing.step_rest_s,
        prefill.attention_flops / timing.prefill_attention_s,
        step.kv_bytes / timing.step_attention_s,
    )
    # A tiny prompt's bytes are lost in the noise of the calls.
    latency_s = min(timing.latency_s, 0.9 * timing.load_s)
    loaded_bytes = (tokens - 1) * model.kv_bytes_per_token
    return Speeds(per_s, loaded_bytes / (timing.load_s - latency_s), latency_s)


def compare(replica: Replica, tokens: int, timing: Timing) -> Comparison:
    times = replica.times(tokens)
    recompute = timing.recompute_s, times.recompute_s, times.recompute_s / timing.recompute_s - 1
    reload = timing.reload_s, times.reload_s, times.reload_s / timing.reload_s - 1
    return Comparison(tokens, *recompute, *reload)
