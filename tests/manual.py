"""Finds the example with which each page of the manual begins, and runs it as a reader would."""

import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
_SEPARATOR = "--- next example ---"
# A reader gives each server its own terminal. Other tests check the programs that do nothing here.
_SHELL = r"""
set -eo pipefail
ip link set lo up
kvstore() {
  case $1 in
    serve | cluster | route | events) ;;
    *) command kvstore "$@"; return ;;
  esac
  local log=$(mktemp -p .)
  command kvstore "$@" > "$log" &
  until [ -s "$log" ]; do kill -0 $!; sleep 0.05; done
  cat "$log"
}
kubectl() { if [ "$1" = exec ]; then shift 3; "$@"; fi; }
curl() {
  case "$*" in
    *127.0.0.1:800?/*) echo vllm:kvstore_hit_tokens_total ;;
    *) command curl "$@" ;;
  esac
}
python() { case $2 in sglang.launch_server | dynamo.*) ;; *) command python "$@" ;; esac; }
for name in docker helm make pip vllm .venv/bin/pytest; do eval "$name() { :; }"; done
"""


@dataclass
class Example:
    """Shell commands, and the output that the page shows for them. There `...` is any text."""

    commands: str
    output: str | None = None

    def matches(self, printed):
        shown = " ".join((self.output or "...").split())
        pattern = ".*".join(re.escape(part.strip()) for part in shown.split("..."))
        return re.fullmatch(pattern, " ".join(printed.split()))


def opening(page):
    text = page.read_text()
    return text if page.name == "README.md" else text.split("\n## ")[0]


def examples(page):
    found = []
    for language, body in re.findall(r"^```(\w*)\n(.*?)^```$", opening(page), re.M | re.S):
        if language == "sh":
            found.append(Example(body))
        elif language == "python":
            found.append(Example(f"python - <<'PROGRAM'\n{body}PROGRAM\n"))
        elif language == "text":
            found[-1].output = body
        elif language == "console":
            found += [Example(*each.split("\n", 1)) for each in re.split(r"(?m)^\$ ", body)[1:]]
    return found


def arguments_of(start):
    """The words after `start`, in each command of the examples that begins with it."""
    text = "\n".join(example.commands for page in PAGES for example in examples(page))
    command = rf"^{re.escape(start)} ((?:'[^']*'|\\\n|[^'\n])*)"
    calls = re.findall(command, text, re.M)
    assert calls, f"no example runs {start}"
    return [shlex.split(call.replace("\\\n", " "), comments=True) for call in calls]


def run(page, folder):
    """Runs a page's examples in a network of their own, and returns what each printed."""
    script = "\n".join(f"echo '{_SEPARATOR}'\n{each.commands}" for each in examples(page))
    # Such a page tells its reader in words to start a shard, or to ask one in a pod.
    has_server = re.search(r"kvstore (serve|cluster)", script)
    if not has_server and re.search(r"kvstore serve|kubectl exec|--tier ", opening(page)):
        script = "kvstore serve --memory 256MiB\n" + script
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    apart = ["unshare", "--net", "--map-root-user", "bash", "-c", _SHELL + script]
    with open(folder / "printed", "w+") as printed:
        shell = subprocess.Popen(
            apart,
            cwd=folder,
            env=os.environ | {"PATH": path, "HF_HUB_OFFLINE": "1"},
            stdout=printed,
            start_new_session=True,
        )
        try:
            assert shell.wait(200) == 0, (folder / "printed").read_text()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    return (folder / "printed").read_text().split(_SEPARATOR)[1:]
