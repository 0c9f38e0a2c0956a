import json

import numpy as np
import pytest

from softmax_lab.errors import InputError
from softmax_lab.trained import evaluate
from softmax_lab.training.resuming import open_run
from tests import toy_task
from tests.toy_task import contents, edit, record, train


def test_a_run_folder_holds_what_the_manual_says(unbroken):
    summary, (_, rows) = json.loads((unbroken / "summary.json").read_text()), record(unbroken)
    assert (summary["format_version"], summary["status"], summary["step"]) == (1, "finished", 12)
    assert summary["variants"]["model"] == "table(width=3, scale=1.0)"
    assert json.loads((unbroken / "config.json").read_text())["model"] == "table"
    assert [row["step"] for row in rows if "train/loss" in row] == [2, 4, 6, 8, 10, 12]
    assert [row["step"] for row in rows if "valid/error" in row] == [4, 8, 12]
    assert sorted(path.name for path in (unbroken / "checkpoints").iterdir()) == ["12", "8"]

    saved = open_run(unbroken)
    assert saved.assets == {"words": ["a", "b"]}
    assert saved.tables["order"].tolist() == [0, 1, 2]
    assert saved.tables["nested"]["none"].shape == (0,)
    predicted = saved.params["table"]["rows"].sum(-1) + saved.params["offset"]
    error = np.mean((predicted - np.linspace(-1, 1, 8)) ** 2)
    assert summary["metrics"]["valid/error"] == pytest.approx(error, rel=1e-5)
    assert evaluate(unbroken)["test/error"] == summary["metrics"]["test/error"]


def test_raising_steps_continues_bit_for_bit(unbroken, tmp_path):
    train(tmp_path, steps=5)
    assert train(tmp_path, checkpoint_every=100)["step"] == 12
    params, rows = record(tmp_path)
    assert (params, [row for row in rows if row["step"] != 5]) == record(unbroken)


def test_a_finished_run_is_left_as_it_is(finished):
    before = contents(finished)
    assert train(finished, model="table(width=3, scale=1.0)")["status"] == "finished"
    assert contents(finished) == before


def test_a_resumed_run_keeps_the_defaults_that_it_began_with(finished, monkeypatch):
    monkeypatch.setitem(toy_task.table.__kwdefaults__, "width", 7)
    assert train(finished, steps=13)["variants"]["model"] == "table(width=3, scale=1.0)"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"learning_rate": 0.2}, r"different config \(learning_rate was 0.1, now 0.2\)"),
        ({"model.width": 4}, "different config"),
        ({"steps": 6}, "already at step 12"),
    ],
)
def test_a_run_is_not_continued_as_another(finished, overrides, message):
    before = contents(finished)
    with pytest.raises(InputError, match=message):
        train(finished, **overrides)
    assert contents(finished) == before


def test_a_schedule_keeps_its_first_horizon_and_ends_at_zero(tmp_path, monkeypatch):
    train(tmp_path / "whole", schedule="cosine", steps=8)
    with pytest.raises(InputError, match=r"decayed to zero at step 8.*init_from"):
        train(tmp_path / "whole", schedule="cosine", steps=9)
    with monkeypatch.context() as patch:
        patch.setenv("TOY_SIGNAL", "SIGTERM@1")
        train(tmp_path / "parts", schedule="cosine", steps=8)
    for steps in (6, 8):
        train(tmp_path / "parts", schedule="cosine", steps=steps)
    assert record(tmp_path / "parts")[0] == record(tmp_path / "whole")[0]


@pytest.mark.parametrize(
    "overrides",
    [{"optimizer": "adm"}, {"optimizer.b1": 1}, {"schedule.warmup": 2}, {"model.depth": 1}],
)
def test_a_mistake_leaves_no_folder(tmp_path, overrides):
    with pytest.raises(InputError):
        train(tmp_path / "runs" / "one", **overrides)
    assert not any(tmp_path.iterdir())


def test_a_newer_format_is_refused(finished):
    edit(finished / "summary.json", format_version=2)
    for action in (train, evaluate):
        with pytest.raises(InputError, match=r"format_version 2.*Upgrade"):
            action(finished)


def test_nan_stops_the_run_and_keeps_the_last_good_checkpoint(tmp_path):
    summary = train(tmp_path, nan_at=6)
    assert (summary["status"], summary["step"]) == ("diverged", 7)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["4"]
    assert record(tmp_path)[1][-1]["step"] == 6


def test_weights_that_overflow_in_the_last_step_are_not_saved(tmp_path):
    summary = train(tmp_path, optimizer="sgd", learning_rate=3e38, model__scale=100, steps=1)
    assert (summary["status"], summary["step"]) == ("diverged", 1)
    assert not (tmp_path / "checkpoints").exists()


def test_a_replica_that_diverges_is_marked_and_the_others_go_on(unbroken, tmp_path):
    sound = train(tmp_path / "sound", replicas=4, steps_per_call=3)["replicas"]["test/error"]
    assert len(set(sound)) == 4
    assert sound[0] == pytest.approx(record(unbroken)[1][-1]["test/error"], rel=1e-4)

    first = open_run(tmp_path / "sound").params["first"]
    doomed = int(first.argmax())
    summary = train(tmp_path / "one", replicas=4, nan_at=2, nan_above=float(np.sort(first)[-2]))
    assert (summary["status"], summary["diverged_replicas"]) == ("finished", [doomed])
    others = np.delete(sound, doomed)
    assert summary["replicas"]["test/error"][doomed] is None
    assert summary["metrics"]["test/error"] == pytest.approx(others.mean(), rel=1e-4)
    assert evaluate(tmp_path / "one")["test/error"] == summary["metrics"]["test/error"]
