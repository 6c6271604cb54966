"""`kvstore plan`, against real architectures, the chart's schema and a real shard."""

import json
import math
import random
from pathlib import Path

import jsonschema
import pytest
import torch
import yaml
from click.testing import CliRunner
from torch.utils.flop_counter import FlopCounterMode

from kvstore.analysis.plan.caches import Layers
from kvstore.analysis.plan.config import MAX_CONFIG_BYTES, Config, find_config
from kvstore.analysis.plan.figures import ACCELERATORS, GIB, parse_rate
from kvstore.analysis.plan.measured import Timing, calibrate
from kvstore.analysis.plan.model import read_model
from kvstore.analysis.plan.roofline import Layout, Replica
from kvstore.analysis.replicas import Fleet
from kvstore.analysis.simulate import Simulation
from kvstore.analysis.trace import read_trace
from kvstore.cli.plan import plan as plan_command
from kvstore.shard.quotas import read_quotas
from kvstore_loadtest import calibration
from small_models import small_model
from support import command

QWEN = "Qwen/Qwen3-32B"
QWEN_CONFIG = {
    "model_type": "qwen3",
    "head_dim": 128,
    "hidden_size": 5120,
    "intermediate_size": 25600,
    "max_position_embeddings": 40960,
    "max_window_layers": 64,
    "num_attention_heads": 64,
    "num_hidden_layers": 64,
    "num_key_value_heads": 8,
    "sliding_window": None,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "use_sliding_window": False,
    "vocab_size": 151936,
}
QWEN_TEXT = json.dumps(QWEN_CONFIG, indent=2)
CHART = Path(__file__).parents[2] / "deploy/helm/kvstore"
LINES = (
    '{"timestamp": 0, "input_length": 1000, "hash_ids": [7, 8]}\n'
    '{"timestamp": 500, "input_length": 1000, "hash_ids": [7, 9]}\n'
)


def run(*arguments):
    return CliRunner().invoke(plan_command, list(map(str, arguments)), catch_exceptions=False)


def plan(*arguments):
    done = run(*arguments, "--json")
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout, parse_constant=pytest.fail)


def refusal(*arguments):
    done = run(*arguments)
    assert done.exit_code
    return done.output


@pytest.fixture
def saved(tmp_path):
    def save(content, name="config.json"):
        content = json.dumps(content) if isinstance(content, dict) else content
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


def test_qwen3_32b_by_name_with_no_network_and_from_its_config(saved):
    report = json.loads(command("plan", QWEN, "--json", HF_HUB_OFFLINE="1").stdout)
    assert report["kv_bytes_per_token"] == 262_144
    for same in (path := saved(QWEN_TEXT), path.parent, "qwen3-32B"):
        assert plan(same)["replica"] == report["replica"]
    assert plan(QWEN, "--kv-dtype", "FP8")["kv_bytes_per_token"] == 131_072


def test_another_name_is_fetched_from_the_hub():
    report = plan("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert (report["config_source"], report["kv_bytes_per_token"]) == ("hub", 30 * 3 * 64 * 2 * 2)


@pytest.mark.parametrize(
    ("name", "kv_bytes", "billions", "active_billions"),
    [
        ("Qwen/Qwen3-8B", 36 * 4096, 8.2, 8.2),
        (QWEN, 64 * 4096, 32.8, 32.8),
        ("meta-llama/Llama-3.1-8B-Instruct", 32 * 4096, 8.03, 8.03),
        ("meta-llama/Llama-3.3-70B-Instruct", 80 * 4096, 70.6, 70.6),
        # Its makers say 5.1B active, without the 0.58B of embeddings.
        ("openai/gpt-oss-120b", 18 * 2048, 116.8, 5.7),
        ("deepseek-ai/DeepSeek-V3", 61 * 576 * 2, 671, 37.5),
    ],
)
def test_built_in_shapes_have_their_published_size(name, kv_bytes, billions, active_billions):
    model = read_model(find_config(name))
    assert model.kv_bytes_per_token == kv_bytes
    assert model.parameters == pytest.approx(billions * 1e9, rel=0.005)
    assert model.active_parameters == pytest.approx(active_billions * 1e9, rel=0.005)


def test_the_arithmetic_is_what_torch_counts():
    real, tokens = small_model(), 24
    real.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        real(torch.zeros((1, tokens), dtype=torch.long), logits_to_keep=1)
    model = read_model(Config(real.config.to_dict(), "file"))
    # Eager attention also computes the pairs that it masks.
    attention = 2 * tokens**2 * model.prefill_pair_flops
    counted = tokens * model.token_flops + model.head_flops + attention
    assert counted == pytest.approx(counter.get_total_flops(), rel=0.001)


@pytest.mark.parametrize("tokens", [1, 7, 8, 9, 16, 29])
def test_a_window_limits_the_pairs_of_queries_and_keys(tokens):
    pairs = [(query, key) for query in range(tokens) for key in range(query + 1)]
    assert Layers("full", 0, 1, 0).pairs(tokens) == len(pairs)
    assert Layers("sliding", 8, 1, 0).pairs(tokens) == sum(q - k < 8 for q, k in pairs)
    assert Layers("chunked", 8, 1, 0).pairs(tokens) == sum(q // 8 == k // 8 for q, k in pairs)


@pytest.mark.parametrize(
    ("quantisation", "bits", "fp8"),
    [
        ({"quant_method": "fp8"}, 8, True),
        ({"quant_method": "awq", "bits": 4}, 4, False),
        ({"quant_method": "gptq", "bits": 4, "group_size": 128}, 4.125, False),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, 8, False),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, 8, False),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, 4.5, False),
        ({"config_groups": {"group_0": {"weights": {"num_bits": 8, "type": "float"}}}}, 8, True),
    ],
)
def test_quantised_weights_shrink_and_kv_does_not(quantisation, bits, fp8, saved):
    nested = {"text_config": QWEN_CONFIG, "quantization_config": quantisation}
    model, embeddings = read_model(find_config(str(saved(nested)))), 2 * 5120 * 151_936
    assert model.weight_bytes == (model.parameters - embeddings) * bits // 8 + 2 * embeddings
    assert (model.kv_bytes_per_token, model.fp8_weights) == (262_144, fp8)


def test_the_times_of_a_case_worked_by_hand():
    report = plan(QWEN, "--devices", 4, "--tokens", 131_072, "--link", "400Gb/s", "--rdma")
    flops = 2 * 31.2e9 * 131_072 + 64 * 4 * 64 * 128 * 131_072**2 / 2
    step_s = (64e9 + 32 * GIB) / (4 * 3.35e12 * 0.8)
    times = report["first_token"]
    assert times["recompute_s"] == pytest.approx(flops / (4 * 989e12 * 0.5), rel=0.005)
    assert times["reload_s"] == pytest.approx(0.002 + 32 * GIB / 40e9 + step_s, rel=0.005)
    assert (report["prefill"]["bound"], report["decode"][0]["bound"]) == ("compute", "memory")
    assert any("longer than" in note for note in report["notes"])


def test_at_the_break_even_bandwidth_reload_takes_as_long_as_recompute():
    rate = plan(QWEN)["first_token"]["break_even_bytes_per_s"]
    even = plan(QWEN, "--link", f"{rate:.0f}B/s", "--assume", "link_share=1")
    assert even["first_token"]["speedup"] == pytest.approx(1)
    slow = plan(QWEN, "--link", f"{rate / 2:.0f}B/s")
    assert slow["saved"]["devices"] == 0
    assert any("saves nothing" in note for note in slow["notes"])


def test_each_rank_loads_a_latent_and_a_step_reads_only_the_experts_it_needs():
    report = plan("deepseek-ai/DeepSeek-V3", "--accelerator", "h200")
    assert report["replica"]["layout"]["devices"] == report["replica"]["layout"]["kv_copies"] == 8
    assert report["first_token"]["reload_s"] > 8 * 8191 * 70_272 / 10e9
    model = read_model(find_config("deepseek-ai/DeepSeek-V3"))
    assert model.step_weight_bytes(1) == pytest.approx(37.5e9, rel=0.01)
    assert model.step_weight_bytes(4096) == pytest.approx(671e9, rel=0.01)


def test_every_accelerator_a_slice_and_ones_own_figures():
    def recompute_s(accelerator, *flags):
        report = plan("Qwen/Qwen3-8B", "--accelerator", accelerator, *flags)
        return report["first_token"]["recompute_s"]

    whole_s = recompute_s("H100")
    assert set(ACCELERATORS) == {"h100", "h200", "b200", "mi355x", "ironwood", "trainium3"}
    for name, figures in ACCELERATORS.items():
        assert recompute_s(name) == pytest.approx(whole_s * 989 / figures.tflops)
    assert recompute_s("h100:3g.40gb") == pytest.approx(whole_s * 7 / 3)
    own = ("tflops=98.9", "memory_bytes=48GiB", "Memory-Bytes-Per-S=1TB/s")
    assert recompute_s("own", *(f"--assume={each}" for each in own)) == pytest.approx(whole_s * 10)


@pytest.mark.parametrize(
    ("text", "bytes_per_s"),
    [("100Gb/s", 12.5e9), ("100GbE", 12.5e9), ("400 gbps", 50e9), ("2GiB/s", 2 * GIB)],
)
def test_a_rate_is_in_bits_or_bytes(text, bytes_per_s):
    assert parse_rate(text) == bytes_per_s


@pytest.mark.parametrize(
    ("flags", "limited_by", "disk"),
    [
        ("--rate 0.01 --copies 3", "copies", False),
        ("--rate 0.01 --link 400Gb/s --rdma", "the speed of one reload", False),
        ("--rate 40 --keep 10s --copies 2", "network traffic", False),
        ("--keep 1h --assume shard_nvme_bytes=0", "memory", False),
        ("--keep 1d", "NVMe capacity", True),
        ("--keep 2h --assume drive_writes_per_day=1", "NVMe endurance", True),
        ("--keep 1d --hit-rate 0.99", "NVMe traffic", True),
    ],
)
def test_the_tier_meets_its_target_and_the_chart_takes_its_values(flags, limited_by, disk):
    report = plan(QWEN, *flags.split())
    demand, tier, figures = report["demand"], report["tier"], report["assumptions"]
    assert (tier["limited_by"], bool(tier["shard_nvme_bytes"])) == (limited_by, disk)
    # The chart fills a volume to 90%.
    shard_bytes = tier["shard_nvme_bytes"] * 0.9 or tier["shard_memory_bytes"]
    assert tier["shards"] * shard_bytes >= demand["capacity_bytes"] * tier["copies"]
    assert tier["shards"] * figures["shard_bytes_per_s"] >= tier["network_bytes_per_s"]
    assert tier["shard_memory_bytes"] <= figures["shard_memory_bytes"]

    values = yaml.safe_load(run(QWEN, *flags.split(), "--helm").stdout)
    assert values == report["helm"]
    assert (values["shards"], values["disk"]["enabled"]) == (tier["shards"], disk)
    defaults = yaml.safe_load((CHART / "values.yaml").read_text())
    schema = json.loads((CHART / "values.schema.json").read_text())
    jsonschema.Draft7Validator(schema).validate(defaults | values)


def test_the_demand_watts_and_money_of_a_case_worked_by_hand():
    report = plan(QWEN, "--rate", 4, "--hit-rate", 0.75, "--keep", "100s", "--link", "25Gb/s")
    demand, tier = report["demand"], report["tier"]
    assert (demand["read_bytes_per_s"], demand["write_bytes_per_s"]) == (6 * GIB, 2 * GIB)
    assert demand["capacity_bytes"] == 202 * GIB
    assert report["helm"] == {
        "shards": 5,
        "memory": "41Gi",
        "copies": 1,
        "disk": {"enabled": False},
    }
    assert tier["watts"] == pytest.approx(5 * (100 + 41 * 0.15))
    assert tier["usd_per_month"] == 5 * (200 + 41 * 3)
    spared_s = plan(QWEN, "--tokens", 6144)["first_token"]["recompute_s"]
    assert report["saved"]["devices"] == pytest.approx(4 * spared_s, rel=0.001)


def test_a_load_past_one_cluster_gets_no_helm_values():
    report = plan(QWEN, "--rate", 1000)
    assert report["helm"] is None
    assert any("Split this load" in note for note in report["notes"])
    assert "at most 256" in refusal(QWEN, "--rate", 1000, "--helm")


def test_a_trace_gets_about_the_smallest_tier_that_reaches_its_hit_rate(saved):
    documents = random.Random(0).choices(range(30), k=150)
    lines = (
        json.dumps({"timestamp": 200 * at, "input_length": 4096, "hash_ids": [each] * 8})
        for at, each in enumerate(documents)
    )
    path = saved("\n".join(lines), "trace.jsonl")
    report = plan(QWEN, "--trace", path, "--hit-rate", 0.5)
    demand, simulation = report["demand"], Simulation(read_trace(path), Fleet())
    blocks = demand["capacity_bytes"] // (512 * 262_144)
    assert simulation.run("lru", blocks).token_hit_rate == demand["token_hit_rate"] >= 0.5
    assert simulation.run("lru", math.floor(blocks * 0.94)).token_hit_rate < 0.5
    assert (report["tokens"], demand["requests_per_s"]) == (4096, pytest.approx(5, rel=0.01))
    traffic = demand["read_bytes_per_s"] + demand["write_bytes_per_s"]
    assert traffic == pytest.approx(5 * GIB, rel=0.01)
    assert report["simulated"]["unlimited"] == 1 - len(set(documents)) / 150

    behind = plan(QWEN, "--trace", path, "--replicas", 1, "--hit-rate", 0.5)
    assert 0 < behind["simulated"]["without_tier"] < 0.5
    assert behind["demand"]["read_bytes_per_s"] < demand["read_bytes_per_s"]
    assert "out of reach" in refusal(QWEN, "--trace", path, "--hit-rate", 0.9)
    assert "give --block-tokens" in refusal(QWEN, "--trace", path, "--block-tokens", 16)


def test_calibration_at_one_length_recovers_a_machine_that_follows_the_roofline():
    def timing(tokens):
        prefill = 1e-9 * tokens * (tokens + 1), 1e-3 * tokens
        reload = 0.01 + 1e-5 * (tokens - 1), 1e-6 * tokens, 0.05
        return Timing(sum(prefill), *prefill, sum(reload), *reload, 0.01)

    model = read_model(find_config(QWEN))
    replica = Replica(model, Layout(1, 1, 0), calibrate(model, 2048, timing(2048)))
    for tokens in (512, 32_768):
        times, real = replica.times(tokens), timing(tokens)
        assert times.recompute_s == pytest.approx(real.recompute_s, rel=0.001)
        assert times.reload_s == pytest.approx(real.reload_s, rel=0.001)


def test_this_machine_is_measured_with_a_real_model_and_shard(tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "_ROUNDS", 1)
    monkeypatch.setattr(calibration, "_MOST_REPEATS", 1)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setenv("TRANSFORMERS_SDPA_FORCE_GQA", "1")  # so that it is undone
    small_model().save_pretrained(tmp_path)
    report = plan(tmp_path / "config.json", "--accelerator", "measured", "--check", "--tokens", 128)
    assert report["accelerator"].endswith("measured over shm")
    assert (report["kv_bytes_per_token"], report["tokens"]) == (2 * 2 * 16 * 2 * 4, 113)
    assert [each["tokens"] for each in report["check"]] == [17, 49, 113, 241, 497]
    assert report["check"][2]["predicted_reload_s"] == report["first_token"]["reload_s"]
    for each in report["check"]:
        assert each["reload_error"] == each["predicted_reload_s"] / each["reload_s"] - 1


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + QWEN_TEXT.replace("\n", "\r\n\r\n"),
        QWEN_TEXT.encode("utf-16"),
        QWEN_TEXT.replace("num_hidden_layers", " NUM_Hidden_Layers").replace("bfloat", "BFloat"),
        QWEN_TEXT.replace(": 64", ': "64"').replace("false", '"False"'),
        QWEN_TEXT.replace(": 8,", ": 8.0,").replace('"bfloat16', '"torch.bfloat16'),
    ],
    ids=["windows", "powershell", "letter case", "quoted", "as python prints"],
)
def test_a_config_reads_the_same_however_it_was_saved(content, saved):
    assert read_model(find_config(str(saved(content)))) == read_model(find_config(QWEN))


def test_a_config_with_sizes_missing_gives_its_kv_and_says_what_is_guessed(saved):
    report = plan(saved(QWEN_CONFIG | {"vocab_size": None, "model_type": "new"}))
    assert report["kv_bytes_per_token"] == 262_144
    assert "'new' is not known" in report["notes"][0]
    assert "no vocab_size" in report["notes"][1]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "not JSON"),
        (QWEN_TEXT.replace("151936", "151936,"), "not JSON: Expecting property name"),
        ("[]", "not a JSON object"),
        ("{}", "num_hidden_layers is missing"),
        ({"head_dim": math.nan}, "head_dim must be a whole number"),
        ({"num_key_value_heads": "n/a"}, "not 'n/a'"),
        ({"num_hidden_layers": 10**9}, "from 1 to 4,096"),
        ({"num_key_value_heads": 7}, "64 heads do not fit 7 KV heads"),
        ({"torch_dtype": "int3"}, "the dtype must be"),
        ({"layer_types": ["new_attention"] * 64}, "type 'new_attention'"),
        ({"layer_types": ["linear_attention"] * 64}, "recurrent layers of a kind"),
        ({"use_bidirectional_attention": True}, "bidirectional"),
        ({"is_encoder_decoder": True}, "an encoder"),
        ({"quantization_config": {"bits": 4, "ignore": ["re:(.*)*x"]}}, "too involved"),
        ({"quantization_config": {"bits": 4, "ignore": ["re:[x"]}}, "a bad pattern"),
        ({"layer_types": ["full_attention"]}, "1 entries for 64 layers"),
        ({"mamba_d_state": 16}, "state-space"),
        ({"quantization_config": {"quant_method": "new"}}, "how many bits"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        pytest.param(" " * (MAX_CONFIG_BYTES + 1), "over the limit of 32 MiB", id="large"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(content, cause, saved):
    assert cause in refusal(saved(QWEN_CONFIG | content if isinstance(content, dict) else content))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--accelerator a1000", "is none of h100"),
        ("--accelerator h100:2g.10gb", "only 1g.10gb, 1g.20gb"),
        ("--accelerator h100:1g.10gb", "do not fit the 9 GiB"),
        ("--accelerator own", "needs three figures"),
        ("--devices 3", "do not split over 3 devices"),
        ("--link 100", "bits like 100Gb/s"),
        ("--assume speed=1", "'speed' is none of tflops"),
        ("--assume compute_share=50", "from 0.001 to 1"),
        ("--rate nan", "nan is not a rate"),
        ("--check", "needs --accelerator measured"),
    ],
)
def test_a_bad_question_is_refused_with_its_cause(flags, cause):
    assert cause in refusal(QWEN, *flags.split())


def test_a_hostile_name_stays_text(saved):
    name = "[bold red]:smile:\x1b[2J.json"
    path = saved(QWEN_CONFIG | {"model_type": "\x1b[2J"}, name)
    shown = CliRunner().invoke(plan_command, [str(path)], color=True, env={"COLUMNS": "500"}).output
    assert "[bold red]:smile:\\x1b[2J.json: 262,144 bytes" in shown
    assert "\x1b[2J" not in shown
    assert "\\x1b[2J" in refusal(name)


@pytest.mark.parametrize(
    "content",
    [
        LINES.replace("[7, 8]", "[7.0, 8.0]").replace("500", "500.0"),
        LINES.replace("[7, 8]", '["7", "8"]').replace("500", '"500"'),
        "\ufeff" + LINES.upper().replace("\n", "\r\n\r\n"),
    ],
    ids=["with a point", "one line as text", "windows"],
)
def test_a_trace_has_the_same_blocks_and_times_however_it_was_saved(content, saved):
    assert [each[:3] for each in read_trace(saved(content))] == [
        (1000, [1, 2], 0),
        (1000, [1, 3], 0.5),
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("[\n" + LINES.replace("}\n{", "},\n{") + "]", "not an array"),
        ("[" + LINES.replace("}\n{", "},{").strip() + "]", "not an array"),
        (LINES.replace("9]", "1e18]"), "line 2: hash_ids must be"),
        (LINES.replace("500", "NaN"), "request 2 of the trace has no timestamp"),
        (LINES.replace("500", '"n/a"'), "request 2 of the trace has no timestamp"),
        (LINES.replace("500", "0"), "give --rate"),
    ],
    ids=["array", "array on a line", "rounded id", "nan", "text", "all at once"],
)
def test_a_bad_trace_is_refused_with_its_cause(content, cause, saved):
    assert cause in refusal(QWEN, "--trace", saved(content))


def test_a_tenants_file_copied_from_a_web_page_is_refused_with_its_cause(saved):
    with pytest.raises(ValueError, match=r"line 2.*no-break spaces"):
        read_quotas(saved('[a]\ntoken =\N{NO-BREAK SPACE}"secret"'))


QWEN_KV_BYTES = 64 * 8 * 256 * 2
FP8_KV = {"quant_algo": "FP8", "kv_cache_scheme": {"num_bits": 8, "type": "float"}}


@pytest.mark.parametrize(
    ("settings", "kv_bytes"),
    [
        ({"attn_type_list": [1] * 64}, QWEN_KV_BYTES),
        ({"quantization_config": FP8_KV}, QWEN_KV_BYTES // 2),
        ({"quantization_config": FP8_KV | {"kv_cache_scheme": "NVFP4"}}, 64 * 8 * 2 * (64 + 8)),
        ({"num_kv_shared_layers": 16}, QWEN_KV_BYTES * 3 // 4),
        ({"v_head_dim": 64}, 64 * 8 * (128 + 64) * 2),
        (
            {"hybrid_layer_pattern": [0, 1] * 32, "sliding_window": 128, "use_sliding_window": True}
            | {"swa_head_dim": 192, "swa_v_head_dim": 64, "swa_num_key_value_heads": 16},
            32 * 8 * 256 * 2,
        ),
        (
            {
                "sparse_attention_config": {
                    "sparse_index_dim": 128,
                    "sparse_attention_freq": [0, 1] * 32,
                }
            },
            QWEN_KV_BYTES + 32 * 128 * 2,
        ),
    ],
)
def test_settings_that_change_the_size_of_the_kv(tmp_path, settings, kv_bytes):
    (tmp_path / "config.json").write_text(json.dumps(QWEN_CONFIG | settings))
    assert plan(tmp_path)["kv_bytes_per_token"] == kv_bytes


def test_the_quantisation_in_a_file_of_its_own_is_followed(tmp_path):
    (tmp_path / "config.json").write_text(QWEN_TEXT)
    declared = {"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}}
    (beside := tmp_path / "hf_quant_config.json").write_text(json.dumps(declared))
    assert plan(tmp_path)["kv_bytes_per_token"] == QWEN_KV_BYTES // 2
    beside.write_text(json.dumps(declared).replace('"FP8"', '"INT3"'))
    assert "its KV is quantised as 'INT3'" in refusal(tmp_path)


def test_a_tier_that_would_not_pay_is_not_sized():
    said = run(QWEN, "--link", "1Gb/s").output
    assert ("This would not pay" in said, "Shards" in said) == (True, False)
    assert "This would not pay" in refusal(QWEN, "--link", "1Gb/s", "--helm")


def test_a_tier_that_costs_more_than_it_frees_says_so_first():
    assert run(QWEN).output.startswith("Reload gives the first token")
    dear = ["--assume", "shard_usd_per_month=1e6"]
    assert run(QWEN, *dear).output.startswith("This would not pay. At these prices")
    assert "This would not pay" in run(QWEN, *dear, "--helm").stderr
    assert "no hits" in plan(QWEN, "--hit-rate", 0)["objection"]


def test_the_estimate_assumes_only_the_transport_of_its_helm_values():
    tcp, rdma = (plan(QWEN, "--devices", 2, "--link", "400Gb/s", *f) for f in ([], ["--rdma"]))
    assert (tcp["replica"]["speeds"]["link_bytes_per_s"], tcp["helm"].get("ucx")) == (5e9, None)
    assert (rdma["replica"]["speeds"]["link_bytes_per_s"], rdma["helm"]["ucx"]) == (40e9, True)
    assert "limits a replica to 5 GB/s" in tcp["notes"][0]
    for report in (tcp, rdma):
        shards_bytes_per_s = report["helm"]["shards"] * report["assumptions"]["shard_bytes_per_s"]
        assert shards_bytes_per_s >= report["replica"]["speeds"]["link_bytes_per_s"]


def test_a_trace_in_seconds_has_its_own_rate(saved):
    row = {"parent_chat_id": -1, "input_length": 64, "output_length": 1, "type": "text", "turn": 1}
    rows = (row | {"chat_id": n, "timestamp": n / 2, "hash_ids": [1, 2, 3, n]} for n in range(21))
    report = plan(QWEN, "--trace", saved("\n".join(map(json.dumps, rows)), "trace.jsonl"))
    assert report["demand"]["requests_per_s"] == 2.1


def test_a_setting_that_is_not_understood_is_named(saved):
    layer = {"per_layer_config": {"03": {"key_rank": 4}}}
    notes = plan(saved(QWEN_CONFIG | layer | {"kv_merge_factor": 2, "eos_token_id": 2}))["notes"]
    assert notes[0].endswith("the sizes leave them out: 'kv_merge_factor', 'key_rank'.")


MLP_WEIGHTS, ATTENTION_WEIGHTS = 3 * 5120 * 25_600, 2 * 5120 * (64 + 8) * 128
FP8 = {"num_bits": 8, "type": "float"}


@pytest.mark.parametrize(
    ("scheme", "fp8_weights"),
    [
        ({"quant_algo": "FP8", "ignore": ["re:.*self_attn.*", "visual*"]}, 64 * MLP_WEIGHTS),
        ({"quant_algo": "FP8", "exclude_modules": ["model.layers.*.mlp"]}, 64 * ATTENTION_WEIGHTS),
        (
            {"quant_method": "fp8", "modules_to_not_convert": ["self_attn", "model.layers.1"]},
            63 * MLP_WEIGHTS,
        ),
        (
            {"quant_algo": "MIXED_PRECISION"}
            | {"quantized_layers": {"model.layers.7.mlp.up_proj": {"quant_algo": "FP8"}}},
            MLP_WEIGHTS // 3,
        ),
        ({"config_groups": {"a": {"targets": ["re:.*mlp.*"], "weights": FP8}}}, 64 * MLP_WEIGHTS),
    ],
)
def test_only_the_modules_that_the_checkpoint_quantises_shrink(scheme, fp8_weights, saved):
    model = read_model(find_config(str(saved(QWEN_CONFIG | {"quantization_config": scheme}))))
    assert model.weight_bytes == 2 * model.parameters - fp8_weights


# Half of its layers see 1,024 tokens, so a checkpoint is as large as the KV of 1,024 tokens.
WINDOWED = QWEN_CONFIG | {"use_sliding_window": True, "sliding_window": 1024}
WINDOWED |= {"layer_types": ["sliding_attention", "full_attention"] * 32}
HALF_KV_BYTES = QWEN_KV_BYTES // 2


def test_a_hybrid_model_stores_and_loads_a_checkpoint_with_each_prompt(saved):
    report = plan(saved(WINDOWED), "--tokens", 4100, "--rate", 1)
    assert report["checkpoint_bytes"] == 1024 * report["kv_bytes_per_token"] == 1024 * HALF_KV_BYTES
    demand = report["demand"]
    assert demand["read_bytes_per_s"] == demand["write_bytes_per_s"] == 3072 * HALF_KV_BYTES
    assert report["first_token"]["reload_s"] == pytest.approx(
        0.002 + 5120 * HALF_KV_BYTES / 2.5e9 + 64e9 / (3.35e12 * 0.8), rel=0.005
    )
    assert "longer than one block" in plan(saved(WINDOWED), "--tokens", 100)["notes"][0]


def test_a_hybrid_model_hits_a_shared_prefix_of_a_trace_from_the_third_request(saved):
    rows = (
        {"timestamp": 1000 * n, "input_length": 2048, "hash_ids": [1, 2, 3, n]} for n in range(8)
    )
    trace = saved("\n".join(map(json.dumps, rows)), "trace.jsonl")
    report = plan(saved(WINDOWED), "--trace", trace, "--rate", 8)
    assert report["simulated"]["unlimited"] == 6 * 3 / 32
    assert report["demand"]["read_bytes_per_s"] == 6 * (1536 + 1024) * HALF_KV_BYTES
    assert plan(QWEN, "--trace", trace)["simulated"]["unlimited"] == 7 * 3 / 32
