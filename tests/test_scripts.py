"""The README's commands, on a Python that only lays out a virtual environment."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PYTHON = """#!/usr/bin/env bash
echo "$(basename "$(dirname "$0")") $*" >> "$LOG"
if [ "$2" = venv ]; then mkdir -p ".venv/$LAYOUT" && cp "$0" ".venv/$LAYOUT/python"; fi
"""


@pytest.mark.skipif(os.name != "posix", reason="It starts Bash scripts directly.")
@pytest.mark.parametrize(
    ("system", "name", "layout"), [("linux-gnu", "python3", "bin"), ("msys", "python", "Scripts")]
)
@pytest.mark.parametrize(("script", "last"), [("demo", "scripts/demo.py"), ("test", "-m pytest")])
def test_the_scripts_find_the_environment(system, name, layout, script, last, tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    for file in ("constraints.txt", "setup.cfg"):
        shutil.copy(ROOT / file, tmp_path)
    (tools := tmp_path / "tools").mkdir()
    (tools / name).write_text(PYTHON)
    (tools / name).chmod(0o755)
    log, search = tmp_path / "log", f"{tools}{os.pathsep}{os.environ['PATH']}"
    env = {"PATH": search, "OSTYPE": system, "LAYOUT": layout, "LOG": log}
    subprocess.run([tmp_path / "scripts" / script], env=env, check=True)
    calls = log.read_text().splitlines()
    assert calls[-2].startswith(f"{layout} -m pip install")
    assert calls[-1].startswith(f"{layout} {last}")
