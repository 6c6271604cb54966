"""Inside a `MultiConnector`, alone or beside a connector that does prefill and decode."""

from unittest.mock import patch

import pytest
from engine import BLOCK, prompt
from vllm.distributed.kv_transfer.kv_connector.v1 import base

from kvstore.client import Client

PROMPT = prompt(3 * BLOCK + 9)


class Handshake(base.KVConnectorHandshakeMetadata):
    pass


class Sibling(base.KVConnectorBase_V1, base.SupportsHMA):
    """Uses the handshake and the request parameters as `NixlConnector` does, and moves no KV."""

    def get_handshake_metadata(self):
        return Handshake()

    def set_xfer_handshake_metadata(self, metadata):
        assert all(isinstance(each, Handshake) for each in metadata.values())
        self.met_ranks = len(metadata)

    def request_finished_all_groups(self, request, block_ids):
        asked = (request.kv_transfer_params or {}).get("do_remote_decode")
        return False, {"do_remote_prefill": True, "remote_port": 1} if asked else None

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 0, False

    def build_connector_meta(self, scheduler_output):
        return base.KVConnectorMetadata()

    def nothing(self, *arguments, **named):
        pass

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = nothing
    update_state_after_alloc = nothing


def multi(order):
    sibling = {"kv_connector": "Sibling", "kv_connector_module_path": __name__}

    def wrap(ours):
        children = {"ours": ours, "sibling": sibling | {"kv_role": "kv_both"}}
        listed = {"connectors": [children[name] for name in order]}
        return {"kv_connector": "MultiConnector", "kv_role": "kv_both"} | {
            "kv_connector_extra_config": listed
        }

    return {"wrap": wrap}


ORDERS = [("ours", "sibling"), ("sibling", "ours")]


@pytest.mark.parametrize("order", [("ours",), *ORDERS], ids="-".join)
def test_it_hits_counts_and_recomputes_after_a_failed_load(start_engine, order):
    engine = start_engine(tp=2, **multi(order))
    assert [engine.reused(PROMPT) for _ in "ab"] == [0, 3 * BLOCK]
    stats = type(engine.scheduler.connector).build_kv_connector_stats(
        {"KVStoreConnector": {"a": 1}}
    )
    assert (stats["KVStoreConnector"].data, engine.counts["hit_tokens"]) == ({"a": 1}, 3 * BLOCK)
    with patch.object(Client, "get", return_value=0):
        assert engine.reused(PROMPT) == 0


@pytest.mark.parametrize("order", ORDERS, ids="-".join)
def test_the_handshake_and_the_hand_over_are_the_siblings(start_engine, order):
    engine = start_engine(tp=2, **multi(order))
    assert engine.scheduler.connector._connectors[order.index("sibling")].met_ranks == 2
    request = engine.add(PROMPT, kv_transfer_params={"do_remote_decode": True})
    engine.run()
    handed_on = engine.handed_on[request.request_id]
    assert handed_on == {"do_remote_prefill": True, "remote_port": 1}
    engine.reused(prompt(3 * BLOCK, seed=1), kv_transfer_params=handed_on)
    assert not engine.counts["fallbacks:handover_late"]


def test_as_the_only_child_it_hands_over_itself(start_engine):
    engine = start_engine(**multi(["ours"]))
    request = engine.add(PROMPT, kv_transfer_params={"do_remote_decode": True})
    engine.run()
    assert engine.handed_on[request.request_id] == {"do_remote_prefill": True}
