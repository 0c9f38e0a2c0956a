"""The manual's examples run, and its links lead somewhere."""

import json
import re
import runpy
import shlex
from pathlib import Path

import pytest

from softmax_lab import attention
from softmax_lab.cli.main import execute, parse
from softmax_lab.formal.languages import LANGUAGES
from softmax_lab.heads.registry import HEADS
from softmax_lab.studies.points import read_points
from softmax_lab.tasks.config import load_config, read_settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


@pytest.fixture(autouse=True)
def _leave_no_trace(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for registry in (HEADS, attention.SCALINGS, LANGUAGES):
        monkeypatch.setattr(registry, "_functions", dict(registry._functions))


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(code, id=f"{page.stem}-{i}")
        for page in PAGES
        for i, code in enumerate(blocks(page, "python"))
    ],
)
def test_a_python_example_runs(code):
    Path("example.py").write_text(code, "utf-8")
    names = runpy.run_path("example.py")
    if "get_sweep" in names:
        assert read_points("example.py", {}, [])
    elif "get_config" in names:
        assert read_settings(load_config("example.py"))


def test_the_new_head_is_trained_and_evaluated_by_the_commands_beside_it(capsys):
    page = ROOT / "docs" / "extending.md"
    Path("low_rank.py").write_text(blocks(page, "python")[0], "utf-8")
    Path("text.txt").write_text("one two three four five six\n" * 300)
    train, evaluate = map(shlex.split, blocks(page, "sh")[0].replace("\\\n", "").splitlines())
    small = ["--config.data.source=text.txt", "--config.model.width=16", "--config.steps=40"]
    assert execute(parse([*train[1:], *small])) == 0
    summary = json.loads(Path("runs/low_rank/summary.json").read_text())
    perplexity = summary["metrics"]["test/perplexity"]
    assert summary["variants"]["head"] == "low_rank(rank=32)"
    assert perplexity < summary["metrics"]["test/unigram_perplexity"] / 2
    capsys.readouterr()
    del HEADS._functions["low_rank"]
    assert execute(parse(evaluate[1:])) == 0
    assert f"{perplexity:.4g}"[:4] in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_no_link_is_dead(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.S)
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
