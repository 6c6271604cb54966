"""A missing extra is named, by an import and by a command."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


def error_without(module, program):
    """Runs `program` in a Python to which `module` looks uninstalled."""
    code = f"import sys; sys.modules[{module!r}] = None; {program}"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    return done.stderr


@pytest.mark.parametrize(
    ("package", "module", "extra"),
    [
        ("kvstore_hf", "transformers", "hf"),
        ("kvstore_router.proxy.server", "aiohttp", "router"),
        ("kvstore_router.dynamo.bridge", "msgspec", "router"),
        ("kvstore_loadtest.users.locustfile", "locust", "loadtest"),
        ("kvstore_loadtest.reload.page", "jinja2", "loadtest"),
    ],
)
def test_an_import_names_its_extra(package, module, extra):
    last_line = error_without(module, f"import {package}").splitlines()[-1]
    assert last_line.startswith(f"ModuleNotFoundError: this needs {module}:")
    assert f'pip install ".[{extra}]"' in last_line
    assert any(each.startswith(module) for each in PROJECT["optional-dependencies"][extra])


def test_a_command_names_its_extra_without_a_traceback():
    error = error_without("torch", "from kvstore.cli import main; main(['demo'])")
    assert error.startswith("Error: this needs torch: install kvstore with its `hf` extra")
