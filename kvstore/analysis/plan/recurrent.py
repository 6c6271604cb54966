"""The weights and state of one recurrent layer, with the shapes that vLLM gives them."""

import math

from kvstore.analysis.plan.attention import Part
from kvstore.analysis.plan.caches import Layers
from kvstore.analysis.plan.config import Config

_MODULES = ("linear_attn", "mamba", "conv", "mixer", "self_attn")
# For each token, a value of the state is decayed, added to and read.
_FLOPS_PER_STATE_VALUE = 6


def recurrent(config: Config, plain_bytes: int) -> Part:
    if config.get("linear_num_value_heads"):
        return _gated_delta(config, plain_bytes)
    if config.get("linear_num_heads"):
        return _kda(config, plain_bytes)
    if config.get("mamba_n_heads", "mamba_num_heads"):
        return _mamba2(config, plain_bytes)
    if config.get("mamba_d_state", "state_size"):
        return _mamba1(config, plain_bytes)
    if config.get("conv_l_cache"):
        return _short_convolution(config, plain_bytes)
    raise ValueError("it has recurrent layers of a kind that plan does not know")


def _gated_delta(config: Config, plain_bytes: int) -> Part:
    hidden, heads = config.hidden, config.number("linear_num_value_heads")
    key_heads, key = config.number("linear_num_key_heads"), config.number("linear_key_head_dim")
    values = heads * config.number("linear_value_head_dim")
    channels, kernel = 2 * key_heads * key + values, config.number("linear_conv_kernel_dim")
    matrices = {
        "in_proj_qkv": hidden * channels,
        "in_proj_z": hidden * values,
        "in_proj_ba": hidden * 2 * heads,
        "conv1d": channels * kernel,
        "out_proj": hidden * values,
    }
    state_bytes = channels * (kernel - 1) * plain_bytes
    state_bytes += values * key * config.dtype_bytes("mamba_ssm_dtype", default=plain_bytes)
    return _part("gated delta", matrices, state_bytes, values * key, key_heads)


def _kda(config: Config, plain_bytes: int) -> Part:
    hidden, heads = config.hidden, config.number("linear_num_heads")
    size, kernel = config.number("linear_head_dim"), config.number("linear_conv_kernel_dim")
    width = heads * size
    low_rank = size * (hidden + width)
    matrices = dict.fromkeys(("q_proj", "k_proj", "v_proj", "o_proj"), hidden * width) | {
        "conv1d": 3 * width * kernel,
        "f_proj": low_rank,
        "b_proj": hidden * heads,
        "g_proj": hidden * width if config.flag("use_full_rank_gate") else low_rank,
    }
    state_bytes = 3 * width * (kernel - 1) * plain_bytes + width * size * 4
    return _part("KDA", matrices, state_bytes, width * size, heads)


def _mamba2(config: Config, plain_bytes: int) -> Part:
    hidden, heads = config.hidden, config.number("mamba_n_heads", "mamba_num_heads")
    width = hidden * config.number("mamba_expand", "expand", default=2)
    width = heads * config.number("mamba_head_dim", default=0) or width
    width = config.number("mamba_d_ssm", default=width)
    size = config.number("mamba_d_state", "ssm_state_size", "state_size")
    channels = width + 2 * config.number("mamba_n_groups", "n_groups", default=1) * size
    kernel = config.number("mamba_d_conv", "conv_kernel", default=4)
    matrices = {
        "in_proj": hidden * (width + channels + heads),
        "conv1d": channels * kernel,
        "out_proj": hidden * width,
    }
    state_bytes = channels * (kernel - 1) * plain_bytes
    state_bytes += width * size * config.dtype_bytes("mamba_ssm_cache_dtype", default=plain_bytes)
    return _part("Mamba", matrices, state_bytes, width * size, heads)


def _mamba1(config: Config, plain_bytes: int) -> Part:
    hidden, size = config.hidden, config.number("mamba_d_state", "state_size")
    width = hidden * config.number("mamba_expand", "expand", default=2)
    if config.flag("no_mlp"):
        width = config.number("intermediate_size", default=width)
    kernel = config.number("mamba_d_conv", "conv_kernel", default=4)
    rank = math.ceil(hidden / 16)
    if config.get("mamba_dt_rank", "time_step_rank") != "auto":
        rank = config.number("mamba_dt_rank", "time_step_rank", default=rank)
    matrices = {
        "in_proj": hidden * 2 * width,
        "conv1d": width * kernel,
        "x_proj": width * (rank + 2 * size),
        "dt_proj": width * rank,
        "out_proj": hidden * width,
    }
    return _part("Mamba", matrices, width * (kernel - 1 + size) * plain_bytes, width * size, width)


def _short_convolution(config: Config, plain_bytes: int) -> Part:
    hidden, kernel = config.hidden, config.number("conv_l_cache")
    channels = config.number("conv_dim", default=hidden)
    matrices = {
        "in_proj": 3 * hidden * channels,
        "conv": channels * kernel,
        "out_proj": hidden * channels,
    }
    return _part("convolution", matrices, channels * (kernel - 1) * plain_bytes, channels, channels)


def _part(name: str, matrices: dict[str, int], state_bytes: int, values: int, heads: int) -> Part:
    flops = _FLOPS_PER_STATE_VALUE * values
    state = Layers(
        "recurrent",
        1,
        1,
        state_bytes,
        name,
        heads,
        prefill_pair_flops=flops,
        decode_pair_flops=flops,
    )
    return Part(_MODULES, matrices, (state,))
