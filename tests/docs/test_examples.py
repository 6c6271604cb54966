"""The README's snippets and each page's first example run, and print what the page shows."""

import tomllib

import pytest
from huggingface_hub import snapshot_download

import manual
from kvstore_loadtest.redis_server import redis_program
from support import need

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: page.name)
def test_the_first_example(page, tmp_path):
    if page.name == "cluster.md":
        need(redis_program(), "redis-server")
    if page.name in ("traces.md", "transformers.md"):  # The examples run without a network.
        snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    examples = manual.examples(page)
    assert examples
    for example, printed in zip(examples, manual.run(page, tmp_path), strict=True):
        assert example.matches(printed), f"{example.commands}\nprinted\n{printed}"


def test_output_that_differs_from_the_page_is_noticed():
    example = manual.Example("", "stored 4\n...\nloaded 4")
    assert example.matches("stored 4\nfound 4\nloaded 4\n")
    assert not example.matches("stored 4\nfound 4\nloaded 3\n")


def test_the_extras_and_files_that_examples_name_exist():
    project = tomllib.loads((manual.ROOT / "pyproject.toml").read_text())["project"]
    extras = {".", *(f".[{name}]" for name in project["optional-dependencies"])}
    assert {target for [target] in manual.arguments_of("pip install")} <= extras
    assert all((manual.ROOT / file).exists() for [file] in manual.arguments_of(".venv/bin/pytest"))
