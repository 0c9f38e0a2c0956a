"""A run writes only into its own folder, and destroys nothing that is not its own."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from softmax_lab.errors import InputError
from softmax_lab.trained import evaluate
from softmax_lab.training import checkpoints, run
from tests.toy_task import contents, edit, record, train


@pytest.mark.parametrize(
    "name", ["config.json", "summary.json", "metrics.jsonl", "words.json", "fingerprints.json"]
)
def test_a_strangers_files_are_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text('{"format_version": 1}')
    with pytest.raises(InputError, match="Choose another"):
        train(tmp_path)
    assert (tmp_path / name).read_text() == '{"format_version": 1}'


def test_other_programs_events_and_checkpoints_outlive_a_start_a_restart_and_a_resume(tmp_path):
    names = ["events.out.tfevents.1700000000.host.1.0", "events.out.tfevents.000000"]
    for name in names:
        (tmp_path / name).write_text("Theirs")
    assert train(tmp_path, nan_at=2)["status"] == "diverged"
    train(tmp_path, nan_at=2, steps=1)
    for name in ("checkpoints/99/model.pt", "checkpoints/007/arrays/x", "checkpoints/best/x"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("Theirs")
        names.append(name)
    assert train(tmp_path, nan_at=2, steps=2)["status"] == "finished"
    assert {(tmp_path / name).read_text() for name in names} == {"Theirs"}
    assert len(list(tmp_path.glob("events.*"))) == 4  # The start's own went with the restart.


@pytest.mark.parametrize("status", ["finished", "interrupted", "diverged"])
@pytest.mark.parametrize("steps", [8, 12, 20])
def test_a_run_without_its_checkpoints_is_never_restarted_over_its_metrics(finished, status, steps):
    shutil.rmtree(finished / "checkpoints")
    edit(
        finished / "summary.json", status=status, **{"metrics": {}} if status != "finished" else {}
    )
    before = contents(finished)
    if (status, steps) == ("finished", 12):
        assert train(finished)["metrics"]["test/error"] > 0
    else:
        with pytest.raises(InputError, match=r"checkpoints are gone|already at step"):
            train(finished, steps=steps)
    assert contents(finished) == before


def test_an_older_checkpoint_does_not_let_a_shorter_run_replace_a_longer_one(finished):
    shutil.rmtree(finished / "checkpoints" / "12")
    with pytest.raises(InputError, match="already at step 12"):
        train(finished, steps=10)


@pytest.mark.parametrize(
    "name", ["runs\\mine", "[1]*", "a.__lock", os.fsdecode(b"caf\xe9"), "link/../run"]
)
def test_weights_are_stored_in_the_folder_that_was_named_and_can_be_read(tmp_path, name):
    (tmp_path / "deep" / "down").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "deep" / "down")
    workdir = tmp_path / name
    workdir.mkdir()
    checkpoints.save_checkpoint(
        workdir, 1, 0.0, {"params": {"w": np.arange(3)}, "tables": {}, "tally": {}}
    )
    assert all(file.is_relative_to(workdir.resolve()) for file in contents(tmp_path))
    found = checkpoints.newest_checkpoint(workdir).read("params")
    assert found["params"]["w"].tolist() == [0, 1, 2]


def test_a_run_resumes_in_a_folder_with_a_backslash(unbroken, finished):
    workdir = finished.rename(finished.with_name("runs\\mine"))
    shutil.rmtree(workdir / "checkpoints" / "12")
    train(workdir)
    assert record(workdir) == record(unbroken)
    assert list(workdir.parent.iterdir()) == [workdir]


@pytest.mark.parametrize("action", [train, evaluate])
def test_a_url_is_refused_after_pathlib_has_shortened_it(tmp_path, monkeypatch, action):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="is a URL"):
        action(Path("scheme://bucket/x"))
    assert not any(tmp_path.iterdir())


def test_a_run_that_began_while_this_one_compiled_is_not_overwritten(
    unbroken, tmp_path, monkeypatch
):
    first_state = run._first_state

    def overtaken(*arguments):
        shutil.copytree(unbroken, tmp_path / "run")
        return first_state(*arguments)

    monkeypatch.setattr(run, "_first_state", overtaken)
    with pytest.raises(InputError, match="Another process"):
        train(tmp_path / "run", seed=1)
    assert record(tmp_path / "run") == record(unbroken)


def test_files_that_nfs_keeps_after_their_removal_stop_nothing(finished, tmp_path, monkeypatch):
    def keep_under_another_name(path, *, dir_fd=None):
        hidden = Path(path).with_name(f".nfs{Path(path).name}")
        os.rename(path, hidden, src_dir_fd=dir_fd, dst_dir_fd=dir_fd)

    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", keep_under_another_name)
        with pytest.raises(InputError, match="Unknown optimizer"):
            train(tmp_path / "new", optimizer="adm")
        assert train(finished, steps=17)["status"] == "finished"
    train(finished, steps=18)
    assert sorted(path.name for path in (finished / "checkpoints").iterdir()) == ["17", "18"]
