"""Files that users write. Each is read, or refused with its name."""

import gzip
import json

from click.testing import CliRunner

from fuzz.draw import DEEP, as_file, as_json
from kvstore.analysis.plan.known import CONFIGS
from kvstore.analysis.trace import read_trace
from kvstore.cli.plan import plan
from kvstore.shard.quotas import read_quotas


def read_or_refuse(read, path):
    try:
        return read(path)
    except ValueError as error:
        if path.name not in str(error):
            raise
        return None


def fuzz_trace(draw):
    record = {"input_length": 600, "hash_ids": [1, draw.pick(2, "b", 2, DEEP)], "timestamp": 0}
    content = b"\r\n".join(draw.some(lambda: as_json(draw, record), 3))
    if draw.one_in(3):
        content = draw.mangle(gzip.compress(content, mtime=0), 2)
    trace = read_or_refuse(read_trace, as_file(content))
    assert all(0 <= each.tokens < 2**32 and all(each.chain) for each in trace or ())
    return trace


def fuzz_tenants(draw):
    lines = []
    for name in ("acme", draw.pick("beta", "ACME", "acme.token", draw.text()))[: 1 + draw.below(2)]:
        lines.append(f"[{name}]")
        settings = {"memory": "1GiB", "disk": 0, "ttl": "1h", "regions": ["eu"]}
        for setting, value in ({"token": f"secret-{len(lines)}"} | settings).items():
            lines.append(f"{setting} = {json.dumps(draw.vary(value))}")
    quotas = read_or_refuse(read_quotas, as_file(draw.mangle("\n".join(lines).encode())))
    for quota in quotas or ():
        assert quota.tokens
        assert all(quota.tokens)
        assert "/" not in quota.name
        assert all(each is None or each > 0 for each in (quota.memory_bytes, quota.ttl_s))
    return quotas


HYBRID_SETTINGS = [
    {"full_attention_interval": 4, "mamba_n_heads": 8, "mamba_d_state": 16},
    {"hybrid_override_pattern": "M*-", "num_hidden_layers": 3, "conv_l_cache": 3},
    {"sliding_window": 8, "per_layer_config": {"01": {"head_dim": 8}}, "num_kv_shared_layers": 1},
    {"num_hidden_layers": 1, "block_configs": [{"attention": {}, "ffn": {"ffn_mult": 2}}]},
    {"quantization_config": {"bits": 4, "group_size": 32, "ignore": ["re:.*mlp.*", "*.gate"]}},
]


def fuzz_model_config(draw):
    config = draw.pick(*CONFIGS.values()) | draw.pick({}, {"layer_types": DEEP}, {"dtype": "fp16"})
    config |= draw.pick({}, *HYBRID_SETTINGS)
    path = as_file(as_json(draw, draw.pick(config, {"text_config": config})), "config.json")
    done = CliRunner().invoke(plan, [str(path)], catch_exceptions=False)
    assert "\x1b" not in done.output
    return not done.exit_code
