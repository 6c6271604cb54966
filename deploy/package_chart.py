"""Packages the chart with a registry's images as its defaults, and prints its version.

python3 deploy/package_chart.py REGISTRY/PATH FOLDER
"""

import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def package(prefix: str, folder: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9.-]*(:\d+)?(/[a-z0-9][a-z0-9._-]*)+", prefix):
        sys.exit(f"{prefix!r} is not REGISTRY/PATH in lower case, like registry.example.com/team")
    version: str = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    with tempfile.TemporaryDirectory() as scratch:
        chart = shutil.copytree(ROOT / "deploy/helm/kvstore", Path(scratch, "kvstore"))
        # As text, so that `helm show values` keeps the comments.
        for path in (chart / "values.yaml", *chart.glob("examples/*")):
            text = path.read_text().replace("repository: kvstore", f"repository: {prefix}/kvstore")
            text = re.sub(r"kvstore-vllm:[\d.]+", f"{prefix}/kvstore-vllm:{version}", text)
            path.write_text(re.sub(r"tag: [\d.]+", f"tag: {version}", text))
        versions = [f"--version={version}", f"--app-version={version}"]
        for command in (["lint", "--strict"], ["package", *versions, f"--destination={folder}"]):
            subprocess.run(["helm", *command, chart], stdout=sys.stderr, check=True)
    return version


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    print(package(*sys.argv[1:]))
