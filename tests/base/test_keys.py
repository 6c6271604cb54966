import json
import os
import subprocess
import sys
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest
import torch
from xxhash import xxh3_64_intdigest

from kvstore import Media, Namespace
from kvstore.keys import part_keys

SPACE = Namespace("model", "rev", "bf16/2x2x8", 4)
TOKENS = list(range(100, 118))


@pytest.mark.parametrize(
    "case", json.loads((Path(__file__).parents[1] / "golden_keys.json").read_text())
)
def test_golden_vectors(case):
    assert [key.hex() for key in Namespace(**case["namespace"]).keys(**case["call"])] == case[
        "keys"
    ]


def test_a_key_stands_for_its_full_block_and_all_before_it():
    keys = SPACE.keys(TOKENS)
    assert len(keys) == 4
    assert SPACE.keys(TOKENS[:11]) == keys[:2]
    assert SPACE.keys(TOKENS[:3]) == SPACE.keys([]) == []
    changed = SPACE.keys([*TOKENS[:5], 0, *TOKENS[6:]])
    assert changed[0] == keys[0]
    assert not set(changed[1:]) & set(keys)


def test_a_chain_extended_block_by_block_is_the_same_chain():
    identity = {"salt": "s", "adapter": "a", "media": [Media(2, "one"), Media(9, "two")]}
    keys = []
    for start in range(0, len(TOKENS), 4):
        keys = SPACE.keys(TOKENS[start : start + 4], **identity, after=keys)
    assert keys == SPACE.keys(TOKENS, **identity)


def test_part_keys_follow_the_documented_format():
    keys = SPACE.keys(TOKENS)[:2]
    fields = [b"\1\1\0\0\0\0\0\0\0k", b"\1\2\0\0\0\0\0\0\0\xc3\xa9"]
    assert part_keys(keys, ["k", "é"]) == [
        sha256(b"kvstore part v1" + key + field).digest()[:16] for key in keys for field in fields
    ]
    assert part_keys(keys, []) == keys


def test_whatever_changes_the_bytes_changes_every_key():
    chains = [
        SPACE.keys(TOKENS),
        replace(SPACE, model="other").keys(TOKENS),
        replace(SPACE, revision="other").keys(TOKENS),
        replace(SPACE, layout="fp8/2x2x8").keys(TOKENS),
        replace(SPACE, block_tokens=8).keys(TOKENS),
        replace(SPACE, model="modelr", revision="ev").keys(TOKENS),
        SPACE.keys(TOKENS, salt=""),
        SPACE.keys(TOKENS, salt="a"),
        SPACE.keys(TOKENS, salt="b"),
        SPACE.keys(TOKENS, adapter="a"),
        SPACE.keys(TOKENS, adapter="a@new-weights"),
    ]
    assert len({key for keys in chains for key in keys}) == sum(map(len, chains))


def test_another_image_misses_from_its_block_on():
    one = SPACE.keys(TOKENS, media=[Media(9, b"x" * 63 + b"1")])
    for media in ([], [(9, b"x" * 63 + b"2")], [(10, b"x" * 63 + b"1")]):
        other = SPACE.keys(TOKENS, media=media)
        assert other[:2] == one[:2]
        assert not set(other[2:]) & set(one)


@pytest.mark.parametrize("form", [tuple, np.array, torch.tensor, lambda t: np.array(t, ">i2")])
def test_tokens_in_any_form_give_the_same_keys(form):
    assert SPACE.keys(form(TOKENS)) == SPACE.keys(TOKENS)


@pytest.mark.parametrize("tokens", [[-1], [1 << 32], [1.5], "text", np.ones((1, 8), int)])
def test_bad_tokens_are_refused(tokens):
    with pytest.raises(ValueError, match="flat sequence of integers"):
        SPACE.keys(tokens)


def test_bad_fields_are_refused():
    with pytest.raises(ValueError, match="block_tokens"):
        replace(SPACE, block_tokens=0)
    with pytest.raises(TypeError, match="revision"):
        replace(SPACE, revision=None)
    with pytest.raises(TypeError, match="str or bytes"):
        SPACE.keys(TOKENS, adapter=7)
    with pytest.raises(ValueError, match="start token"):
        SPACE.keys(TOKENS, media=[(-1, b"x")])


@pytest.mark.parametrize("hash_seed", ["1", "2"])
def test_another_process_derives_the_same_keys_without_torch_or_grpcio(hash_seed):
    script = (
        f"import sys; from kvstore import Namespace; print({SPACE}.keys({TOKENS}, salt='s'));"
        "assert not {'torch', 'transformers', 'grpc'} & set(sys.modules)"
    )
    environment = os.environ | {"PYTHONHASHSEED": hash_seed}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed.strip() == str(SPACE.keys(TOKENS, salt="s"))


def test_runs_are_the_same_in_every_release_and_however_a_chain_is_extended():
    space, tokens = Namespace("model", "revision", "layout", 128), list(range(11_000))
    keys = space.keys(tokens)
    starts = [128 * at for at, key in enumerate(keys) if not at or key.run != keys[at - 1].run]
    assert starts == [0, 512, 1024, 2048, 4096, 6144, 8192, 9216, 10240]
    assert keys[7].run == xxh3_64_intdigest(keys[4]) & 0xFFFFFFFF
    runs = [key.run for key in keys]
    for after in (keys[:21], keys[20:21], list(map(bytes, keys[:21]))):
        extended = space.keys(tokens[21 * 128 :], after=after)[len(after) :]
        assert [key.run for key in extended] == runs[21:]
    assert [key.run for key in part_keys(keys, ["k", "v"])[1::2]] == runs
