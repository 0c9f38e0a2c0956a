"""Run folders that earlier releases wrote must work in every later one. Never write them again.

Each was made in its own folder, with `softmax-lab train --config=run/config.json --workdir=run`:
`format_1/` by commit 40595b7, and `format_1_table/` by 25cf856.
"""

import csv
import json
import shutil
from pathlib import Path

import pytest

import softmax_lab
from softmax_lab.studies.report import write_report
from softmax_lab.tasks.language_model import LanguageModel
from softmax_lab.trained import evaluate
from softmax_lab.training.resuming import open_run
from softmax_lab.training.run_folder import read_rows
from tests.toy_task import edit


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "copy") / "run"


def test_a_format_1_run_is_evaluated_resumed_and_reported(run, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="Give its present path"):
        evaluate(run)
    monkeypatch.chdir(run.parent)  # It stores only the path that it was given.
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


def test_a_run_whose_tokens_cannot_be_reproduced_is_used_but_not_resumed(run, monkeypatch):
    monkeypatch.chdir(run.parent)
    edit(run / "summary.json", data_checksum="That of another reader")
    assert softmax_lab.load_model(run).generate("one two", 2, temperature=0) == " three four"
    assert LanguageModel.from_run(open_run(run)).evaluate_text("corpus.txt")["text/perplexity"] < 9
    with pytest.raises(ValueError, match="init_from"):
        softmax_lab.train(softmax_lab.load_config(run / "config.json", {"steps": 70}), run)


def test_a_run_on_a_table_keeps_the_rows_that_it_held_out(tmp_path, monkeypatch):
    monkeypatch.chdir(
        shutil.copytree(Path(__file__).with_name("format_1_table"), tmp_path / "copy")
    )
    stored, config = (json.loads(Path(f"run/{n}.json").read_text()) for n in ("summary", "config"))
    perplexity = stored["metrics"]["test/perplexity"]
    assert evaluate("run")["test/perplexity"] == pytest.approx(perplexity, rel=1e-4)

    for steps in (45, 50):  # The config that began the run says nothing of data.holdout.
        resumed = softmax_lab.train(config | {"steps": steps}, "run")
        assert (resumed["step"], resumed["data_checksum"]) == (steps, stored["data_checksum"])
        assert resumed["config"]["data"]["holdout"] == "last"
    assert softmax_lab.train(config, "fresh")["data_checksum"] != stored["data_checksum"]
