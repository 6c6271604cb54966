import os
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from kvstore.local import local_shard
from kvstore_loadtest.slow_link import SlowLink
from kvstore_loadtest.vllm.server import connector_flags, vllm_server
from small_models import small_model
from support import MIB, assert_no_leak

# Servers take turns on the same cores here, and vLLM would ask for a NUMA node for each rank.
os.environ["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"


@pytest.fixture(scope="session", autouse=True)
def servers_fork():
    program = [str(Path(__file__).with_name("forked_vllm.py"))]
    with patch("kvstore_loadtest.vllm.server._VLLM", program):
        yield


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """A server with ten pages of 128 tokens, and its shard behind a link that can be slowed."""
    folder = tmp_path_factory.mktemp("model")
    model = small_model(hidden_size=64, head_dim=64, max_position_embeddings=1024)
    model.save_pretrained(folder)
    flags = ["--dtype", "float32", "--enforce-eager", "--skip-tokenizer-init"]
    flags += ["--kv-cache-memory-bytes", str(32 * MIB), "--num-gpu-blocks-override", "10"]
    with ExitStack() as stack:
        shard = stack.enter_context(local_shard(64 * MIB, "--metrics", "127.0.0.1:0"))
        link = stack.enter_context(SlowLink(shard.address))
        # This model computes faster than any tier loads.
        flags += connector_flags(link.address, transport="tcp", always_load=True)
        server = stack.enter_context(vllm_server(str(folder), flags, TORCHDYNAMO_DISABLE="1"))
        yield SimpleNamespace(model=model, server=server, shard=shard, link=link)
        assert_no_leak(shard)
