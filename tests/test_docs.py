"""The manual's examples run, and its links lead somewhere."""

import json
import math
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

from softmax_lab.cli.main import execute, parse
from softmax_lab.studies.points import read_points
from softmax_lab.tasks.config import load_config, read_settings
from softmax_lab.training.resuming import open_run
from tests import tiny_models
from tests.registries import restore_afterwards

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


@pytest.fixture(autouse=True)
def _leave_no_trace(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    restore_afterwards(monkeypatch)


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(code, id=f"{page.stem}-{i}")
        for page in PAGES
        if page.stem != "tutorial"  # It trains for minutes, and `make tutorial` runs it.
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


@pytest.mark.parametrize("title", ["lora", "dpo"])
def test_a_fine_tuning_example_runs_on_a_tiny_model(title, tmp_path):
    tiny_models.write(tmp_path, "llama")
    (code,) = blocks(ROOT / "docs" / "pretrained.md", f'python title="{title}"')
    exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tmp_path)), {})


def test_the_notebook_is_the_tutorial():
    cells = json.loads((ROOT / "docs" / "tutorial.ipynb").read_text("utf-8"))["cells"]
    page = re.sub(r"^```\w*$", "", (ROOT / "docs" / "tutorial.md").read_text("utf-8"), flags=re.M)
    notebook = "\n".join("".join(cell["source"]).removeprefix("%%bash") for cell in cells)
    assert notebook.split() == page.split()


def follow(file, capsys, *flags):
    """Saves an example of extending.md and runs its commands, giving `flags` to the first.

    Returns the run's summary, and what each command printed.
    """
    text = (ROOT / "docs" / "extending.md").read_text("utf-8")
    pairs = re.findall(r"^```python\n(.*?)^```.*?^```sh\n(.*?)^```", text, re.S | re.M)
    code, commands = next(pair for pair in pairs if f"--import={file} " in pair[1])
    Path(file).write_text(code, "utf-8")
    Path("text.txt").write_text("one two three four five six\n" * 300)
    printed = []
    for line in commands.replace("\\\n", "").splitlines():
        with pytest.MonkeyPatch.context() as patch:  # Each command starts as a new process would.
            restore_afterwards(patch)
            code = execute(parse([*shlex.split(line)[1:], *(() if printed else flags)]))
        del sys.modules[f"imported_{Path(file).stem}"]
        output = capsys.readouterr()
        assert code == 0, output.err
        printed.append(output.out)
    return json.loads(next(Path("runs").glob("*/summary.json")).read_text()), printed


SMALL = ["--config.devices=1", "--config.data.source=text.txt", "--config.model.width=16"]
SMALL += ["--config.steps=40", "--config.batch_size=8", "--config.context=8"]


def test_the_new_head_is_trained_and_evaluated(capsys):
    summary, (_, evaluated) = follow("low_rank.py", capsys, *SMALL, "--config.learning_rate=0.03")
    perplexity = summary["metrics"]["test/perplexity"]
    assert summary["variants"]["head"] == "low_rank(rank=32)"
    assert perplexity < summary["metrics"]["test/unigram_perplexity"] / 2
    assert f"{perplexity:.4g}"[:4] in evaluated


def test_the_new_body_is_trained_and_generates(capsys):
    flags = "--config.head=full", "--config.learning_rate=0.05"
    summary, (_, generated) = follow("convolution.py", capsys, *SMALL, *flags)
    assert summary["variants"]["model"] == "convolution(width=16, layers=3)"
    assert generated.startswith("one two three four five six")


def test_the_new_classifier_learns_parity_and_carries_it_to_longer_strings(capsys):
    flags = "--config.replicas=1", "--config.test_length=10"
    summary, _ = follow("gru.py", capsys, *flags)
    assert summary["metrics"]["valid/accuracy"] == 1 and summary["metrics"]["test/accuracy"] > 0.9


def test_the_new_position_scheme_is_trained(capsys):
    flags = "--config.head=full", "--config.model.layers=1", "--config.learning_rate=0.03"
    summary, _ = follow("relative.py", capsys, *SMALL, *flags)
    assert "positions=relative(reach=8)" in summary["variants"]["model"]
    layer = open_run("runs/relative").params["body"]["transformer"]["layer_0"]
    assert layer["positions"]["table"].any()


def test_the_new_task_is_served_by_every_command(capsys):
    summary, (_, evaluated, swept, reported, listed) = follow("largest.py", capsys)
    loss = summary["metrics"]["test/loss"]
    assert loss < math.log(8) / 10 and summary["variants"]["model"] == "linear"
    assert f"{loss:.4g}"[:5] in evaluated and f"{loss:.4g}"[:5] in reported
    assert swept.count("pending") == 2
    assert (
        "largest\n      Points at the largest" in listed and "model (largest)\n  linear" in listed
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_no_link_is_dead(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.S)
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
