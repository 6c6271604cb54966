import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from sglang_rank import Rank  # first: it makes the rest importable

# isort: split
import huggingface_hub.constants
import transformers

from kvstore_sglang import identity


@pytest.fixture
def model(tmp_path):
    folder = tmp_path / "model"
    transformers.LlamaConfig(
        architectures=["LlamaForCausalLM"],
        num_hidden_layers=4,
        hidden_size=64,
        num_attention_heads=4,
        dtype="bfloat16",
    ).save_pretrained(folder)
    (folder / "model.safetensors").write_bytes(b"first weights")
    return folder


@pytest.fixture
def new_rank(shard, model, monkeypatch, caplog):
    ranks = []
    # Every rank is in this process, which is older than the models that the tests write.
    monkeypatch.setattr(identity, "process_started_ns", time.time_ns)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def new(extra=(), kind=Rank, **options):
        extra = {"address": shard.address, **dict(extra)}
        ranks.append(kind(extra, **{"model_path": str(model), **options}))
        return ranks[-1]

    yield new
    with ThreadPoolExecutor(32) as threads:  # each may take a second
        list(threads.map(lambda rank: rank.detach(), ranks))
    # SGLang logs an exception from a backend and takes it for a miss.
    swallowed = [record for record in caplog.get_records("call") if record.exc_info]
    assert not swallowed


@pytest.fixture
def start(new_rank):
    return lambda *extra, **options: new_rank(*extra, **options).attach()
