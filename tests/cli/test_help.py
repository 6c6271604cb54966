"""How commands are listed and found."""

import re
from unittest.mock import patch

import pytest
from click.testing import CliRunner

from kvstore.cli import main
from kvstore.cli.bench import bench, bench_shard

BENCHMARKS = ["cluster", "eviction", "gpu", "hf", "route", "ucx", "vllm"]


def invoke(*arguments, **variables):
    return CliRunner().invoke(main, arguments, env=variables, terminal_width=80)


def test_the_help_lists_each_command_once_and_the_operators_first():
    page = invoke("--help").output
    listed = re.findall(r"^  ([a-z-]+)  +[A-Z]", page.partition("Run and operate")[2], re.MULTILINE)
    assert listed[:2] == ["serve", "status"]
    assert sorted(listed) == sorted(set(main.commands) - {f"bench-{each}" for each in BENCHMARKS})


@pytest.mark.parametrize("name", BENCHMARKS)
def test_a_benchmark_has_the_same_options_under_its_released_name(name):
    new, old = invoke("bench", name, "--help"), invoke(f"bench-{name}", "--help")
    assert new.exit_code == old.exit_code == 0
    assert new.output.replace(f"bench {name}", f"bench-{name}", 1) == old.output


def test_bench_with_no_name_measures_a_shard():
    with patch.object(bench_shard, "callback") as measure:
        assert invoke("bench", "--clients", "3", "--json").exit_code == 0
    assert measure.call_args.kwargs.items() >= {"clients": [3], "as_json": True}.items()


def test_a_named_benchmark_ignores_the_settings_of_the_unnamed_one():
    with patch.object(bench.commands["eviction"], "callback") as measure:
        assert invoke("bench", "eviction", "--seed", "7", KVSTORE_FOLDER="/nowhere").exit_code == 0
    assert measure.call_args.kwargs["seed"] == 7


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["--json", "eviction"], "options go after the name"), (["evict"], "No such command")],
)
def test_a_mistake_in_naming_a_benchmark(arguments, cause):
    result = invoke("bench", *arguments)
    assert result.exit_code == 2
    assert cause in result.output
