"""What the connector takes for granted in vLLM and the engine in these tests does not exercise."""

import inspect
import time
from pathlib import Path

import pytest
import vllm
from engine import BLOCK, prompt
from prometheus_client import REGISTRY as METRICS
from releases import BY_MANAGER, make_arg_parser
from vllm.config import LoRAConfig, MultiModalConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, SupportsHMA
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorLogging, KVConnectorProm
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1 import kv_cache_interface
from vllm.v1.core import single_type_kv_cache_manager as managers

import manual
from kvstore_vllm import KVStoreConnector, groups, identity, layout
from kvstore_vllm.settings import Settings


def source_of(module):
    """Without importing it, since it may need a GPU's libraries."""
    return Path(vllm.__path__[0], *module.split(".")).with_suffix(".py").read_text()


def test_the_manual_names_this_release():
    assert (
        vllm.__version__.split("+")[0] in (Path(__file__).parents[2] / "docs/vllm.md").read_text()
    )


def test_every_hook_is_one_of_vllms_and_takes_its_arguments():
    hooks = [name for name in vars(KVStoreConnector) if not name.startswith("_")]
    for name in set(hooks) - ({"supports_transfer_polling"} if not BY_MANAGER else set()):
        theirs = getattr(KVConnectorBase_V1, name, None) or getattr(SupportsHMA, name)
        if not isinstance(theirs, property):
            named = inspect.signature(theirs).parameters.values()
            positional = [each for each in named if each.kind == each.POSITIONAL_OR_KEYWORD]
            inspect.signature(getattr(KVStoreConnector, name)).bind(*positional)
    assert len(hooks) > 20


def test_the_names_that_are_looked_for_exist():
    for kind in {*groups._KINDS, *groups._SCRATCH} - {"SlidingWindowMLA"}:
        assert hasattr(kv_cache_interface, f"{kind}Spec") or hasattr(managers, f"{kind}Manager")
    assert set(identity._MEDIA_SETTINGS) <= set(MultiModalConfig.__dataclass_fields__)
    assert set(identity._ADAPTER_SETTINGS) <= set(LoRAConfig.__dataclass_fields__)
    files = ("cpu_attn", "flash_attn", "flashinfer", "flex_attention", "triton_attn")
    for backend, file in zip(sorted(layout._HEADS_APART), files, strict=True):
        assert f"class {backend}(" in source_of(f"v1.attention.backends.{file}")
    assert "layer.isa = " in source_of("v1.attention.backends.cpu_attn")
    assert "mm_processor_cache_gb == 0" in source_of("renderers.base")


def test_the_engine_core_calls_what_these_tests_call_in_its_place():
    core = source_of("v1.engine.core")
    assert "set_xfer_handshake_metadata_pp_aware(" in core
    assert 'engine_id}_dp{dp_rank}"' in core
    assert "init_kv_output_aggregator(" in core
    assert core.index("resolve_kv_cache_layout(") < core.index("determine_available_memory(")
    for method in ("get_draft_model", "reload_weights", "update_weights", "reset_weights"):
        assert f"def {method}(" in source_of("v1.worker.gpu_worker")


def test_the_instance_id_is_the_time_of_the_start(start_engine):
    before_ns = time.time_ns()
    assert before_ns < int(start_engine().scheduler.vllm_config.instance_id) < time.time_ns()


def test_counts_reach_vllms_metrics_and_log(start_engine):
    engine = start_engine()
    for _ in "ab":
        engine.reused(prompt(BLOCK + 1))
    config, counts = engine.scheduler.vllm_config, {**engine.counts, "fallbacks:slow": 2}
    KVConnectorProm(config, ["engine"], {0: ["0"]}).observe(counts)
    assert METRICS.get_sample_value("vllm:kvstore_hit_tokens_total", {"engine": "0"}) == BLOCK
    name = {"engine": "0", "replica": config.kv_transfer_config.engine_id}
    assert METRICS.get_sample_value("vllm:kvstore_replica_info", name) == 1
    labels = {"engine": "0", "cause": "slow"}
    assert METRICS.get_sample_value("vllm:kvstore_fallbacks_total", labels) == 2

    log, lines = KVConnectorLogging(config.kv_transfer_config), []
    log.observe(counts)
    log.observe(counts)
    log.log(lambda form, text: lines.append(text))
    assert f"hit_tokens={2 * BLOCK}" in lines[0]


@pytest.mark.parametrize("arguments", manual.arguments_of("vllm serve"), ids=lambda words: words[0])
def test_the_manuals_examples_parse(arguments):
    transfer = make_arg_parser(FlexibleArgumentParser()).parse_args(arguments).kv_transfer_config
    assert KVConnectorFactory.get_connector_class(transfer) is KVStoreConnector
    assert Settings.read(transfer.kv_connector_extra_config).address == "127.0.0.1:7400"
