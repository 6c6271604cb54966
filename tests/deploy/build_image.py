"""Runs deploy/Dockerfile's steps into build/image, on what .dockerignore lets through."""

import json
import os
import re
import shlex
import shutil
from dataclasses import asdict
from pathlib import Path
from string import Template

from containers import BUILT, REPOSITORY, Image, run

# The way to the package index.
_PASSED = re.compile(r"PIP_.*|.*_PROXY|SSL_CERT_.*", re.IGNORECASE)


def copy_context(to):
    everything, *rules = (REPOSITORY / ".dockerignore").read_text().split()
    assert everything == "*"
    ignored = [rule.removeprefix("**/") for rule in rules if not rule.startswith("!")]
    kept = {rule[1:] for rule in rules if rule.startswith("!")}

    def ignore(folder, names):
        if Path(folder) == REPOSITORY:
            return set(names) - kept
        return shutil.ignore_patterns(*ignored)(folder, names)

    shutil.copytree(REPOSITORY, to, ignore=ignore)


def steps():
    """Of the stages that are built on Python's image."""
    on_python = False
    for line in (REPOSITORY / "deploy/Dockerfile").read_text().replace("\\\n", "").splitlines():
        instruction, _, rest = line.partition(" ")
        on_python = rest.startswith("python:") if instruction == "FROM" else on_python
        if on_python and instruction not in ("", "#", "EXPOSE"):
            yield instruction, rest


def build():
    shutil.rmtree(BUILT, ignore_errors=True)
    copy_context(BUILT / "context")
    for instruction, rest in steps():
        words = shlex.split(rest)
        match instruction:
            case "FROM":
                (root := BUILT / words[2]).mkdir()
                image = Image(str(root))
                env = {name: value for name, value in os.environ.items() if _PASSED.fullmatch(name)}
            case "ARG":
                name, default = rest.split("=")
                env[name] = os.environ.get(name, default)
            case "ENV":
                given = (Template(word).substitute(image.env) for word in words)
                image.env |= dict(word.split("=", 1) for word in given)
            case "COPY":
                stage = words[0].removeprefix("--from=") if words[2:] else "context"
                shutil.copytree(f"{BUILT}/{stage}/{words[-2]}", f"{root}/{words[-1]}")
            case "RUN":
                run(*image.sandbox(env, {}, also=["/etc"]), "sh", "-c", rest)
            case "WORKDIR" | "USER":
                setattr(image, instruction.lower(), rest)
            case "ENTRYPOINT" | "CMD":
                setattr(image, instruction.lower(), json.loads(rest))
            case _:
                raise NotImplementedError(instruction)
    (BUILT / "image.json").write_text(json.dumps(asdict(image)))


if __name__ == "__main__":
    build()
