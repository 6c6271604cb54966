"""Lists what users can depend on in a checkout, one item to a line.

`python surface.py CHECKOUT KIND...` prints the items of the kvstore that Python imports, which must
be that checkout's. It uses only public names, so that it also runs against earlier releases.
"""

import inspect
import json
import re
import socket
import subprocess
import sys
import tempfile
import tomllib
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from importlib import import_module
from pathlib import Path
from unittest.mock import patch
from urllib.request import urlopen

import click
import yaml
from prometheus_client import REGISTRY, generate_latest
from prometheus_client.parser import text_string_to_metric_families

import kvstore
from kvstore.cli import main
from kvstore.keys import part_keys
from kvstore.local import child_process
from kvstore.wire import shard_pb2

_CHART = "deploy/helm/kvstore"
_PROTOCOLS = ("__init__", "__enter__", "__exit__")


def python(checkout):
    for package in map(import_module, ("kvstore", "kvstore_hf")):
        for name in package.__all__:
            yield from _object(f"{package.__name__}.{name}", getattr(package, name))
    yield from _object("kvstore.keys.part_keys", part_keys)
    # These two cannot be imported without their engines.
    for package in ("kvstore_sglang", "kvstore_vllm"):
        source = (checkout / "clients" / package / "__init__.py").read_text()
        for name in re.findall(r'"(\w+)"', source.partition("__all__")[2]):
            yield f"{package}.{name}"


def _object(name, value):
    yield name
    if inspect.isfunction(value) or inspect.ismethod(value):
        yield from _parameters(name, value)
    elif inspect.isclass(value):
        members = dict(inspect.getmembers(value))
        if is_dataclass(value):
            yield from (f"{name}.{field.name}" for field in fields(value))
        yield from (f"{name}[{at}] is {each}" for at, each in enumerate(members.get("_fields", ())))
        # Users get these two from `connect` and `Client.replica`, and never construct them.
        if value in (kvstore.Client, kvstore.Replica):
            del members["__init__"]
        inherited = {*dir(tuple), *dir(Exception)} - set(_PROTOCOLS)
        for member, content in members.items():
            if member in _PROTOCOLS and not inspect.isfunction(content):
                continue
            if member in _PROTOCOLS[1:]:
                yield f"{name}.{member}"
            elif member == "__init__" or not (member.startswith("_") or member in inherited):
                yield from _object(f"{name}.{member}", content)


def _parameters(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    required = []
    for position, each in enumerate(parameters):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{name} takes any {each.kind.description} argument"
            continue
        yield f"{name} takes {each.name}"
        if each.kind != each.KEYWORD_ONLY:
            yield f"{name} takes {each.name} at position {position}"
        if each.default is each.empty:
            required.append(each.name)
    yield f"{name} requires only ({', '.join(required)})"


def command(checkout, group=main, path="kvstore"):
    yield path
    arguments = [each for each in group.params if isinstance(each, click.Argument)]
    for each in group.params:
        names = each.opts + each.secondary_opts
        if each in arguments:
            names = [f"argument {arguments.index(each)}"]
        yield from (f"{path} {name}" for name in names)
        if each.envvar:
            yield f"{path} {names[0]} from {each.envvar}"
        yield from (f"{path} {names[0]} {choice}" for choice in getattr(each.type, "choices", ()))
    for name, child in getattr(group, "commands", {}).items():
        yield from command(checkout, child, f"{path} {name}")


def rpc(checkout):
    file = shard_pb2.DESCRIPTOR
    for service in file.services_by_name.values():
        for each in service.methods:
            yield f"{each.full_name}({each.input_type.name}) returns {each.output_type.name}"
    yield from _messages(file.message_types_by_name.values(), file.enum_types_by_name.values())


def _messages(messages, enums):
    for enum in enums:
        yield from (f"{enum.full_name}.{each.name} = {each.number}" for each in enum.values)
    for message in messages:
        for field in message.fields:
            named = field.message_type or field.enum_type
            kind = named.name if named else f"type {field.type}"
            repeated = "repeated " if field.is_repeated else ""
            yield f"{field.full_name} = {field.number}, {repeated}{kind}"
        yield from _messages(message.nested_types, message.enum_types)


def metric(checkout):
    """Scrapes a real shard, proxy and bridge, and the client in this process."""
    with tempfile.TemporaryDirectory() as folder, socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        closed = f"127.0.0.1:{unlistening.getsockname()[1]}"
        Path(folder, "shared").mkdir()
        Path(folder, "tenants").write_text('[one]\ntoken = "secret"')
        with _running(
            f"serve --memory 4MiB --listen 127.0.0.1:0 --metrics 127.0.0.1:0 "
            f"--disk {folder}/disk:16MiB --backing file://{folder}/shared "
            f"--tenants {folder}/tenants --redis redis://{closed}"
        ) as banner:
            with kvstore.connect(_address(banner), token="secret", timeout_s=30) as cache:
                cache.lookup([bytes(16)])
            yield from _scraped(re.search(r"http://\S+/metrics", banner)[0])
        with _running(
            f"route --tier {closed} --replica http://{closed} --listen 127.0.0.1:0"
        ) as banner:
            yield from _scraped(f"http://{_address(banner)}/metrics")
        with _running(
            f"dynamo --tier {closed} --worker name=a,events=ipc://{folder}/a --metrics 127.0.0.1:0"
        ) as banner:
            yield from _scraped(re.search(r"http://\S+/metrics", banner)[0])
        with kvstore.connect(closed) as cache:
            cache.lookup([bytes(16)])
    yield from _families(generate_latest(REGISTRY).decode())


@contextmanager
def _running(arguments):
    program = [sys.executable, "-Pm", "kvstore", *arguments.split()]
    with child_process(program, stdout=subprocess.PIPE) as process:
        yield process.stdout.readline()


def _address(banner):
    return re.search(r"listening on (\S+)", banner)[1]


def _scraped(url):
    with urlopen(url, timeout=30) as page:
        return _families(page.read().decode())


def _families(page):
    for family in text_string_to_metric_families(page):
        if "kvstore" in family.name and not family.name.endswith("_created"):
            yield f"{family.name} is a {family.type}"
            for sample in family.samples:
                yield from (f"{family.name} has the label {label}" for label in sample.labels)


def helm(checkout):
    yield from _paths("", yaml.safe_load((checkout / _CHART / "values.yaml").read_text()))
    schema = json.loads((checkout / _CHART / "values.schema.json").read_text())
    yield from (f"{path} is accepted" for path in _paths("", _properties(schema)))
    alerts = (checkout / _CHART / "files/alerts.yaml").read_text()
    yield from (f"alert {name}" for name in re.findall(r"alert: (\w+)", alerts))


def _properties(schema):
    return {name: _properties(each) for name, each in schema.get("properties", {}).items()}


def _paths(prefix, values):
    for name, value in values.items():
        yield prefix + name
        if isinstance(value, dict):
            yield from _paths(f"{prefix}{name}.", value)


def build(checkout):
    project = tomllib.loads((checkout / "pyproject.toml").read_text())["project"]
    yield from (f"extra {name}" for name in project["optional-dependencies"])
    for targets in re.findall(r"^([a-z][\w -]*):(?!=)", (checkout / "Makefile").read_text(), re.M):
        yield from (f"make {target}" for target in targets.split())


def vllm(checkout):
    """The connector's settings and metrics. This kind needs vLLM's environment."""
    from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorProm
    from vllm.engine.arg_utils import EngineArgs, KVTransferConfig

    from kvstore_vllm.settings import Settings

    yield from (f"setting {field.name}" for field in fields(Settings))
    transfer = KVTransferConfig(
        kv_connector="KVStoreConnector", kv_connector_module_path="kvstore_vllm", kv_role="kv_both"
    )
    with tempfile.TemporaryDirectory() as folder:
        model = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
        Path(folder, "config.json").write_text(json.dumps(model))
        arguments = EngineArgs(model=folder, skip_tokenizer_init=True, kv_transfer_config=transfer)
        # Newer releases ask for Triton, though no kernel runs. Kernels must be imported before.
        arguments.create_model_config()
        with patch("vllm.triton_utils.HAS_TRITON", True):
            config = arguments.create_engine_config()
        KVConnectorProm(config, ["engine"], {0: ["0"]})
    page = generate_latest(REGISTRY).decode()
    yield from (line for line in _families(page) if line.startswith("vllm:"))


KINDS = {each.__name__: each for each in (python, command, rpc, metric, helm, build, vllm)}

if __name__ == "__main__":
    for kind in sys.argv[2:]:
        print("\n".join(f"{kind}: {line}" for line in sorted(set(KINDS[kind](Path(sys.argv[1]))))))
