"""Run the Python blocks of the README and of each page, in order, and follow their links."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

DOCS = Path(__file__).parent
README = DOCS.parent / "README.md"
PAGES = [README, *sorted(DOCS.rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run(code, folder):
    (folder / "page.py").write_text(code)
    done = subprocess.run([sys.executable, "page.py"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=str)
def test_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "Agg")
    run("\n".join(blocks(page, "python")), tmp_path)


def test_readme_shows_its_real_output(tmp_path):
    def numbers(text):
        return [float(x) for x in re.findall(r"-?\d+\.\d+", text)]

    # The last digits depend on the processor.
    printed = numbers(run(blocks(README, "python")[0], tmp_path))
    assert printed == pytest.approx(numbers(blocks(README, "text")[0]), rel=0.01)


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    titles = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def test_links_lead_somewhere():
    broken = []
    for page in [*PAGES, DOCS.parent / "benchmarks" / "README.md"]:
        for file, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            # The site copies the tutorials to generated/.
            target = page.parent / file.replace("generated/", "../tutorials/") if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, file, anchor))
    assert not broken


def test_the_map_of_the_papers_names_real_tests():
    named = re.findall(r"`(test_\w+\.py)::(\w+)`", (DOCS / "papers.md").read_text())
    assert named
    for file, test in named:
        assert f"def {test}(" in (DOCS.parent / "tests" / file).read_text(), (file, test)
