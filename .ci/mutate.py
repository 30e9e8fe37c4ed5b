"""Break each formula of mutations.toml in a copy of the package, and expect a test to fail."""

import shutil
import subprocess
import sys
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parent.parent


def is_caught(mutation):
    with tempfile.TemporaryDirectory() as folder:
        for name in ("pn_torch", "tests", "benchmarks"):
            shutil.copytree(ROOT / name, Path(folder, name), ignore=shutil.ignore_patterns(".*"))
        shutil.copy(ROOT / "pyproject.toml", folder)
        path = Path(folder, "pn_torch", mutation["file"])
        source, status = path.read_text(), "no match"
        if source.count(mutation["old"]) == 1:
            path.write_text(source.replace(mutation["old"], mutation["new"]))
            command = [sys.executable, "-m", "pytest", "--exitfirst", f"tests/{mutation['test']}"]
            status = subprocess.run(command, cwd=folder, capture_output=True).returncode
    # Pytest's status 1 is a failed test; any other would be a fault of the mutation itself.
    verdict = "caught" if status == 1 else f"MISSED ({status})"
    print(f"{verdict}: {mutation['file']}: {mutation['new']}", flush=True)
    return status == 1


mutations = tomllib.loads(Path(__file__).with_name("mutations.toml").read_text())["mutations"]
chosen = [m for m in mutations if not sys.argv[1:] or m["file"].startswith(tuple(sys.argv[1:]))]
with ThreadPoolExecutor(2) as pool:
    sys.exit(not all(list(pool.map(is_caught, chosen))))
