import contextlib
import gc
import json
import resource
import shutil
import signal
import sys

import jax.numpy as jnp
import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from softmax_lab.errors import InputError
from softmax_lab.training import checkpoints, recorder
from softmax_lab.training.run_folder import locked
from tests.toy_task import record, train


class Killed(BaseException):
    """Stands for `kill -9`: nothing in the library catches it."""


def tensorboard_steps(workdir, tag):
    events = EventAccumulator(str(workdir))
    events.Reload()
    return [event.step for event in events.Tensors(tag)]


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_a_signal_saves_and_the_run_resumes_bit_for_bit(unbroken, tmp_path, monkeypatch, name):
    handler = signal.getsignal(getattr(signal, name))
    with monkeypatch.context() as patch:
        patch.setenv("TOY_SIGNAL", f"{name}@1")
        summary = train(tmp_path)
    assert (summary["status"], summary["step"]) == ("interrupted", 5)
    assert signal.getsignal(getattr(signal, name)) is handler
    train(tmp_path)
    assert record(tmp_path) == record(unbroken)


@pytest.mark.parametrize(
    ("owner", "name", "call"),
    [
        (checkpoints, "_checksums", 1),  # In the first save.
        (checkpoints, "_checksums", 2),  # In a later one.
        (recorder.Recorder, "finish", 1),  # After the last evaluation is logged.
    ],
)
def test_a_killed_run_ends_where_an_unbroken_one_does(unbroken, tmp_path, owner, name, call):
    original, calls = getattr(owner, name), []

    def dying(*args):
        calls.append(args)
        if len(calls) == call:
            raise Killed
        return original(*args)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        patch.setattr(owner, name, dying)
        train(tmp_path)
    with (tmp_path / "metrics.jsonl").open("a") as log:
        log.write('{"step": 1, "seconds": 0.1, "train/lo')
    assert train(tmp_path)["status"] == "finished"
    assert record(tmp_path) == record(unbroken)
    assert tensorboard_steps(tmp_path, "train/loss") == [2, 4, 6, 8, 10, 12]
    assert tensorboard_steps(tmp_path, "valid/error") == [4, 8, 12]


def largest_file(folder):
    return max((p for p in folder.rglob("d/*") if p.is_file()), key=lambda p: p.stat().st_size)


def flip_a_bit(checkpoint):
    data = bytearray(largest_file(checkpoint).read_bytes())
    data[len(data) // 2] ^= 1
    largest_file(checkpoint).write_bytes(data)


def test_a_damaged_checkpoint_falls_back_to_the_one_before(unbroken, finished, capsys):
    flip_a_bit(finished / "checkpoints" / "12")
    train(finished)
    messages = capsys.readouterr().err
    assert "12 is damaged" in messages
    assert "Resuming from step 8" in messages
    assert record(finished) == record(unbroken)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: largest_file(path).unlink(),
        lambda path: shutil.rmtree(path / "arrays"),
        lambda path: (path / "manifest.json").unlink(),
        lambda path: (path / "manifest.json").write_text(""),
        lambda path: (path / "manifest.json").write_text('{"sha256": {}}'),
        lambda path: (path / "manifest.json").write_text('{"sha256": 1}'),
    ],
)
def test_every_kind_of_damage_is_noticed(finished, damage):
    damage(finished / "checkpoints" / "12")
    assert checkpoints.newest_checkpoint(finished).step == 8


def test_nothing_is_deleted_when_every_checkpoint_is_damaged(finished):
    for step in ("8", "12"):
        flip_a_bit(finished / "checkpoints" / step)
    with pytest.raises(InputError, match="Every checkpoint"):
        train(finished)
    assert len(list((finished / "checkpoints").iterdir())) == 2


@contextlib.contextmanager
def files_of_at_most(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_save_that_does_not_fit_keeps_the_earlier_checkpoints(tmp_path):
    train(tmp_path, data__rows=5000, steps=4)
    with files_of_at_most(20_000), pytest.raises(OSError, match=r"step 8 .*: File too large$"):
        train(tmp_path, data__rows=5000, steps=8)
    # A write that was still pending may bring `partial` back, and the resume then removes it.
    assert {path.name for path in (tmp_path / "checkpoints").iterdir()} - {"partial"} == {"4"}
    assert json.loads((tmp_path / "summary.json").read_text())["status"] == "interrupted"
    assert train(tmp_path, data__rows=5000, steps=8)["status"] == "finished"
    assert not (tmp_path / "checkpoints" / "partial").exists()


def test_a_second_process_is_refused(finished):
    with locked(finished), pytest.raises(InputError, match="Another process"):
        train(finished, steps=20)


def test_a_failed_save_prints_no_traceback_for_its_pending_writes(tmp_path, monkeypatch):
    printed = []
    monkeypatch.setattr(sys, "unraisablehook", printed.append)
    parts = {"params": {str(n): jnp.ones(100_000) for n in range(20)}, "tables": {}, "tally": {}}
    with files_of_at_most(1500), pytest.raises(OSError, match="File too large"):
        checkpoints.save_checkpoint(tmp_path, 1, 0.0, parts)
    checkpoints.save_checkpoint(tmp_path / "elsewhere", 1, 0.0, parts)  # By then they have ended.
    gc.collect()
    assert not printed
