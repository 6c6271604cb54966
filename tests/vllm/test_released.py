from hashlib import sha256

import numpy as np
import pytest
import vllm
from engine import BLOCK, CONFIG, mla, prompt

from kvstore.client import Client
from released import lost


def test_no_released_setting_or_metric_is_lost():
    assert lost("vllm") == []


# What the connector of commit 2889189 put for each of these engines.
RELEASED_PUTS = {
    "plain": ({}, "32ec71a2cde600a2"),
    "tp 2, pp 2": ({"tp": 2, "pp": 2}, "eba2b40ea8d6b74c"),
    "mla": ({"spec": mla, "tp": 2}, "03061c7dab864408"),
    "an unknown backend": ({"backend": "NewBackend", "tp": 2}, "922ae697fd81adfa"),
    "fp8": ({"settings": {"fp8": True}}, "12fa22b4ea0a005f"),
}


@pytest.mark.parametrize("case", RELEASED_PUTS)
def test_a_dense_model_keeps_its_released_keys_and_bytes(start_engine, monkeypatch, case):
    def adjust(config):
        """Keys depend on the releases of vLLM and transformers too, and are meant to."""
        monkeypatch.setattr(vllm, "__version__", "any")
        monkeypatch.setattr(type(config.model_config.hf_config), "to_dict", lambda _: CONFIG)

    def record(client, keys, blocks, *arguments, **named):
        payload = np.concatenate([part for [part] in blocks.to_send(np.arange(len(keys)))])
        stored.update(zip(keys, map(bytes, payload.reshape(len(keys), -1)), strict=True))
        return put(client, keys, blocks, *arguments, **named)

    put, stored, (arguments, expected) = Client.put, {}, RELEASED_PUTS[case]
    monkeypatch.setattr(Client, "put", record)
    start_engine(adjust=adjust, **arguments).reused(prompt(3 * BLOCK + 9), cache_salt="tenant")
    digest = sha256(b"".join(key + stored[key] for key in sorted(stored)))
    assert digest.hexdigest()[:16] == expected
