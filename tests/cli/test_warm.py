"""What `kvstore warm` reads. tests/vllm_servers has it at work."""

import pytest

from kvstore_loadtest.warm import read_documents
from support import command


def test_a_text_reads_the_same_however_it_was_saved(tmp_path):
    (path := tmp_path / "manual.txt").write_bytes("\ufeffOne\r\ntwo".encode())
    assert read_documents(path, as_chat=False)[0].body == {"prompt": "One\ntwo"}
    [document] = read_documents(path, as_chat=True)
    assert document.body["messages"][0] == {"role": "system", "content": "One\ntwo"}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", b" \n", "a.txt is empty"),
        ("a.txt", b"\xff\xfe", "not UTF-8 text"),
        (
            "a.jsonl",
            b'{"prompt": "a"}\n\n{"text": "a"}',
            "line 3: expected an object with a prompt",
        ),
        ("a.jsonl", b'{"prompt": "\xff"}', "line 1: not one JSON object in UTF-8"),
    ],
)
def test_a_bad_file_is_named_before_anything_is_sent(tmp_path, name, content, cause):
    (path := tmp_path / name).write_bytes(content)
    done = command("warm", path, "--endpoint", "http://127.0.0.1:1")
    assert (done.returncode, cause in done.stderr) == (1, True)
