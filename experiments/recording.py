"""Where the experiments keep their runs, results, figures and tables.

Runs go under runs/experiments, so a script that is started again resumes them, or only redraws.
A toy run writes everything under its own folder, and leaves the docs alone.
"""

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import softmax_lab
from experiments.sizes import TOY, size
from softmax_lab.cli.process import keep_freed_memory
from softmax_lab.studies.groups import Run, find_runs
from softmax_lab.studies.report import write_report

ROOT = Path(__file__).resolve().parents[1]
OUTPUT = Path(TOY).absolute() if TOY else ROOT
RUNS = OUTPUT / "runs" / "experiments"
RESULTS = OUTPUT / "experiments" / "results"
FIGURES = OUTPUT / "docs" / "figures"

TOY_LANGUAGE_MODEL: dict[str, Any] = size(
    {},
    toy={
        "data.source": "zipf(vocab_size=200)",
        "data.tokenizer": "words",
        "data.min_count": 1,
        "model.width": 16,
        "model.layers": 1,
        "steps": 4,
        "eval_every": 4,
    },
)
"""The overrides that shrink a language model for a toy run. A real run has none."""

keep_freed_memory()  # As the command line does.


def train(name: str, config: str, overrides: dict[str, Any]) -> dict[str, Any]:
    """The summary of the run of this name, which is trained if it has not finished."""
    summary = softmax_lab.train(softmax_lab.load_config(config, overrides), RUNS / name)
    if summary["status"] == "interrupted":
        raise SystemExit("Interrupted. Run the same command to resume.")
    return summary


def train_formal(name: str, config: str, overrides: dict[str, Any]) -> dict[str, Any]:
    """`train` for a formal task, which a toy run cuts to a few steps, seeds and short strings."""
    toy = {"steps": 2, "replicas": 2, "train_length": 2, "test_length": 2, "test_strings": 2}
    return train(name, config, overrides | size({}, toy=toy))


def sweep(name: str, script: str, *flags: str) -> None:
    """Runs `softmax-lab sweep` with one of these scripts as its config."""
    command = [sys.executable, "-m", "softmax_lab", "sweep", f"--config={script}", *flags]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    if code := subprocess.call([*command, f"--workdir={RUNS / name}"], env=environment):
        raise SystemExit(code)


def report(name: str) -> list[Run]:
    """Writes a sweep's report, and returns its runs."""
    print(write_report(RUNS / name), end="\n\n")
    return find_runs(RUNS / name)[0]


def config(run: Run) -> dict[str, Any]:
    """A run's config, with its call strings as they were given."""
    return json.loads((run.path / "config.json").read_text())


def history(name: str, metric: str) -> dict[int, float]:
    """A metric of the run of this name, by step."""
    lines = map(json.loads, (RUNS / name / "metrics.jsonl").read_text().splitlines())
    return {line["step"]: line[metric] for line in lines if metric in line}


def save_results(name: str, results: dict[Any, Any]) -> None:
    """Writes experiments/results/NAME.json to five significant digits, a line for each key."""
    text = json.dumps(results, default=lambda array: np.asarray(array).tolist())
    rounded = json.loads(text, parse_float=lambda number: float(f"{float(number):.5g}"))
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in rounded.items())
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def load_results(name: str) -> dict[str, Any]:
    """What `save_results` wrote."""
    return json.loads((RESULTS / f"{name}.json").read_text())


def panels(rows: int, columns: int, **sharing: Any) -> tuple[Figure, list[Any]]:
    """A figure, and its axes in reading order."""
    figure = Figure(figsize=(3.7 * columns, 3.1 * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **sharing).flat)
    for panel in axes:
        panel.grid(alpha=0.25)
    return figure, axes


def save_figure(name: str, figure: Figure) -> None:
    """Writes docs/figures/NAME.png."""
    FIGURES.mkdir(parents=True, exist_ok=True)
    figure.savefig(FIGURES / f"{name}.png", dpi=100)


def listed(numbers: Iterable[float], spec: str = ".2f") -> str:
    """Several numbers, such as one for each seed, as one cell of a table."""
    return ", ".join(format(number, spec) for number in numbers)


def publish_table(name: str, header: list[Any], rows: list[list[Any]]) -> None:
    """Prints a Markdown table, and puts it in the docs after the line `<!-- table: NAME -->`."""
    lines = (header, ["---"] * len(header), *rows)
    table = "".join("| " + " | ".join(map(str, line)) + " |\n" for line in lines)
    print(table)
    if TOY:
        return
    place = re.compile(rf"(<!-- table: {name} -->\n)(\|.*\n)*")
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        if place.search(text := page.read_text("utf-8")):
            page.write_text(place.sub(lambda found: found[1] + table, text), "utf-8")
