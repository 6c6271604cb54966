"""The main job: from the checkout, and installed elsewhere."""

import json
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil
import pytest
from transformers import AutoTokenizer

from kvstore.local import child_process
from small_models import small_model
from support import KVSTORE, is_gone, wait_until

CHECKOUT = Path(__file__).parents[2]
pytestmark = pytest.mark.timeout(900)


def succeed(*command, cwd=None):
    return subprocess.check_output(command, cwd=cwd, text=True)


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.save_pretrained(folder)
    small_model(vocab_size=len(tokenizer), max_position_embeddings=1024).save_pretrained(folder)
    return folder


def follow_demo(process, last_step):
    """Reads its progress up to a step, and returns the processes that it has by then."""
    assert any(line.startswith(last_step) for line in process.stderr)
    children = psutil.Process(process.pid).children(recursive=True)
    assert len(children) >= 3
    return children


def test_the_demo_on_the_real_model():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with child_process([*KVSTORE, "demo", "--json"], **pipes) as process:
        children = follow_demo(process, "Replica B reloads")
        report = json.loads(process.communicate()[0])
    assert process.returncode == 0
    assert report["replica_a"]["reused_tokens"] == 0
    assert 4000 <= report["replica_b"]["reused_tokens"] < report["replica_b"]["prompt_tokens"]
    assert report["replica_a"]["answer"] != report["replica_b"]["answer"]
    assert report["kv_identical"]
    assert report["disk_gb_per_s"] > 0
    assert report["answer_matches_own_cache"]
    wait_until(lambda: all(map(is_gone, children)))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_demo_leaves_nothing_running(model_folder, number):
    command = [*KVSTORE, "demo", "--model", model_folder]
    with child_process(command, stderr=subprocess.PIPE) as process:
        children = follow_demo(process, "Replica A computes")
        process.send_signal(number)
        assert "Traceback" not in process.communicate()[1]
    wait_until(lambda: all(map(is_gone, children)))


def test_a_model_that_is_not_there_is_named(tmp_path):
    result = subprocess.run([*KVSTORE, "demo", "--model", tmp_path], capture_output=True, text=True)
    assert result.returncode == 1
    assert f"cannot load the model '{tmp_path}'" in result.stderr


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout(tmp_path, model_folder, source):
    tree, venv = tmp_path / "tree", tmp_path / "venv"
    left_out = shutil.ignore_patterns(".*", "build", "dist", "*.so", "*.egg-info", "__pycache__")
    shutil.copytree(CHECKOUT, tree, ignore=left_out)
    if source == "wheel":  # by way of an sdist
        succeed(sys.executable, "-m", "build", "--outdir", tmp_path, tree)
        [package] = tmp_path.glob("*.whl")
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for arguments in (["init"], ["add", "."], ["commit", "-m", "all"]):
            succeed(*git, *arguments, cwd=tree)
        package = f"git+{tree.as_uri()}"
    succeed(sys.executable, "-m", "venv", venv)
    succeed(venv / "bin/pip", "install", "--no-compile", package)
    shutil.rmtree(tree)

    kvstore = venv / "bin/kvstore"
    serve = [kvstore, "serve", "--memory", "1MiB", "--listen", "127.0.0.1:0"]
    with child_process(serve, stdout=subprocess.PIPE, cwd=tmp_path) as shard:
        assert "listening on" in shard.stdout.readline()
    without_torch = subprocess.run([kvstore, "demo"], capture_output=True, text=True)
    assert "needs torch and transformers" in without_torch.stderr

    # Lends it this environment's torch and transformers, behind its own packages.
    [packages] = venv.glob("lib/python*/site-packages")
    (packages / "lent.pth").write_text(sysconfig.get_path("purelib"))
    table = succeed(kvstore, "demo", "--model", model_folder, cwd=tmp_path)
    assert [line.split()[-2] for line in table.splitlines() if "Tokens reused" in line] == ["928"]
    assert table.count(" yes ") == 3
