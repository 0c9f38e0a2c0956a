"""A run folder that the first release wrote must work in every later one. Never write it again.

It was made in `format_1/`, with `softmax-lab train --config=run/config.json --workdir=run`.
"""

import csv
import json
import shutil
from pathlib import Path

import pytest

import softmax_lab
from softmax_lab.studies.report import write_report
from softmax_lab.tasks.language_model import LanguageModel
from softmax_lab.training.metrics import read_rows
from softmax_lab.training.run import evaluate
from softmax_lab.training.saved_run import open_run


def test_a_format_1_run_is_evaluated_resumed_and_reported(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "copy"))
    run = Path("run")
    stored, rows = json.loads((run / "summary.json").read_text()), read_rows(run / "metrics.jsonl")
    perplexity = stored["metrics"]["test/perplexity"]
    assert stored["format_version"] == 1
    assert evaluate(run)["test/perplexity"] == pytest.approx(perplexity, rel=1e-4)
    model = LanguageModel.from_run(open_run(run))
    assert model.generate("one two", length=3, temperature=0) == "one two three four five"

    write_report(run)
    (row,) = csv.DictReader((run / "report.csv").read_text().splitlines())
    assert float(row["test/perplexity"]) == perplexity

    config = softmax_lab.load_config(run / "config.json", {"steps": stored["step"] + 10})
    resumed = softmax_lab.train(config, run)
    assert (resumed["status"], resumed["step"]) == ("finished", stored["step"] + 10)
    assert resumed["metrics"]["test/perplexity"] < perplexity
    assert read_rows(run / "metrics.jsonl")[: len(rows)] == rows
