"""A result belongs to the config, the data and the code that it is labelled with."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import softmax_lab
from softmax_lab.cli.main import execute, parse
from softmax_lab.errors import InputError
from softmax_lab.trained import evaluate
from softmax_lab.training.resuming import open_run
from softmax_lab.training.run_folder import RunFolder
from tests import toy_task
from tests.toy_task import contents, edit, train


def resume_from_its_config(workdir, **overrides):
    return softmax_lab.train(softmax_lab.load_config(workdir / "config.json", overrides), workdir)


@pytest.mark.parametrize(
    "change", [{"learning_rate": 0.2}, {"model": "table(width=4)"}, {"seed": 1}]
)
def test_an_edited_config_json_neither_resumes_nor_relabels_a_run(finished, change, capsys):
    trained = open_run(finished).settings
    edit(finished / "config.json", steps=20, **change)
    before = contents(finished)
    with pytest.raises(InputError, match=f"different config .{next(iter(change))} was"):
        resume_from_its_config(finished)
    assert contents(finished) == before
    assert open_run(finished).settings == trained
    assert "The edit is ignored" in capsys.readouterr().err


def test_steps_and_bookkeeping_may_be_edited_in_config_json(finished, capsys):
    edit(finished / "config.json", steps=13, log_every=1, microbatches=2)
    assert resume_from_its_config(finished)["step"] == 13
    assert "Warning" not in capsys.readouterr().err


def test_a_run_that_ends_without_a_finite_score_has_diverged(tmp_path, capsys):
    flags = "--config.score_above=-9", "--config.steps=2"
    assert execute(parse(toy_task.command("train", tmp_path, *flags))) == 3
    assert json.loads((tmp_path / "summary.json").read_text())["status"] == "diverged"
    assert "diverged at step 2" in capsys.readouterr().err


def test_a_replica_that_ends_without_a_finite_score_is_left_out_of_the_means(tmp_path):
    summary = train(tmp_path, replicas=4, score_above=0, steps=2)
    lost = np.flatnonzero(open_run(tmp_path).params["first"] > 0).tolist()
    assert 0 < len(lost) < 4
    assert (summary["status"], summary["diverged_replicas"]) == ("finished", lost)
    others = np.delete(np.array(summary["replicas"]["test/error"], float), lost)
    assert summary["metrics"]["test/error"] == pytest.approx(others.mean())
    assert evaluate(tmp_path)["test/error"] == summary["metrics"]["test/error"]


@pytest.fixture(scope="module")
def begun(tmp_path_factory):
    """A project with `a.txt`, and with a run on it that was begun from there."""
    project = tmp_path_factory.mktemp("project")
    (project / "a.txt").write_text("The corpus")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project)
        train("runs/one", data__source="./a.txt", steps=2)
    return project


@pytest.fixture
def project(begun, tmp_path, monkeypatch):
    """A copy of it, seen from a directory with another `a.txt`."""
    (tmp_path / "a.txt").write_text("A decoy")
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(begun, tmp_path / "copy")


def test_a_runs_data_is_found_from_any_directory_wherever_the_run_is_moved(begun, project):
    run = project / "runs" / "one"
    assert open_run(run).settings.data.source == str(project / "a.txt")
    alone = shutil.copytree(run, project.parent / "alone")
    assert open_run(alone).settings.data.source == str(begun / "a.txt")
    assert evaluate(run) == evaluate(alone)
    assert resume_from_its_config(run, steps=3)["step"] == 3


@pytest.mark.parametrize(
    ("directory", "source"),
    [(".", "a.txt"), (".", "runs/../a.txt"), ("runs", "../a.txt"), ("runs", "a.txt")],
)
def test_any_spelling_of_the_datas_path_is_the_same_run(project, monkeypatch, directory, source):
    monkeypatch.chdir(project / directory)
    before = contents(project)
    assert train(project / "runs" / "one", data__source=source, steps=2)["status"] == "finished"
    assert contents(project) == before


def test_data_that_is_a_link_keeps_its_name_and_is_followed_anew(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("blob", "newer"):
        Path(name).write_text(name)
    link = tmp_path / "a.txt.gz"
    link.symlink_to("blob")
    train("run", data__source="a.txt.gz", steps=2)
    monkeypatch.chdir("run")
    assert open_run(".").settings.data.source == str(link)
    link.unlink()
    link.symlink_to("newer")
    with pytest.raises(InputError, match="data has changed"):
        evaluate(".")


def test_other_data_is_refused_whatever_it_is_called(project):
    run = project / "runs" / "one"
    with pytest.raises(InputError, match="data has changed"):
        train(run, data__source="a.txt")
    Path("b.txt").write_text("Another")
    with pytest.raises(InputError, match=r"different config .data\.source was"):
        train(run, data__source="b.txt")
    (project / "a.txt").write_text("Edited")
    for action in (resume_from_its_config, evaluate):
        with pytest.raises(InputError, match="data has changed"):
            action(run)


def test_data_that_has_moved_may_be_named_anew(project):
    run = project / "runs" / "one"
    edit(run / "summary.json", without=["paths"])
    Path("a.txt").unlink()
    (project / "a.txt").rename("moved.txt")
    edit(run / "config.json", data={"source": "moved.txt", "rows": 8})
    assert evaluate(run)["test/error"] > 0
    assert resume_from_its_config(run, steps=3)["step"] == 3


def test_a_run_does_not_go_on_with_other_code(tmp_path, capsys):
    def command(name, code, *flags):
        (tmp_path / "mine.py").write_bytes(code)
        own = f"--import={tmp_path}/mine.py", f"--workdir={tmp_path}/run"
        return execute(parse([name, *own, *flags])), capsys.readouterr().err

    config = f"--config={toy_task.__file__}", "--config.steps=2"
    assert command("train", b"gain = 1\nbias = 0\n", *config)[0] == 0
    assert command("train", b"gain = 1\r\ndef get_sweep():\r\n  pass\r\nbias = 0", *config)[0] == 0
    code, messages = command("train", b"gain = 2\nbias = 0\n", *config, "--config.steps=3")
    assert (code, "mine.py has changed" in messages) == (2, True)
    code, messages = command("evaluate", b"gain = 2\nbias = 0\n")
    assert (code, messages.startswith("Warning: The file mine.py")) == (0, True)


def test_a_name_keeps_the_meaning_that_it_had_in_training(finished, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("softmax_lab.variants.REPLACED", {"constant"})
        with pytest.raises(InputError, match="used the built-in constant"):
            evaluate(finished)
        assert train(finished.with_name("mine"), steps=1)["replaced_variants"] == ["constant"]
    with pytest.raises(InputError, match="used your own constant"):
        evaluate(finished.with_name("mine"))


def test_a_name_that_was_not_built_in_yet_was_the_users(finished):
    filled = RunFolder(finished).summary()["variants"] | {"attention.normalizer": "softpick"}
    edit(finished / "summary.json", without=["replaced_variants"], variants=filled)
    with pytest.raises(InputError, match="used your own softpick"):
        evaluate(finished)
