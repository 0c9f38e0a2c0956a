import json
import os
import sys
from pathlib import Path

import pytest

from softmax_lab.cli.main import execute, parse
from softmax_lab.studies.local_runner import Machine, run_points
from softmax_lab.training.run_folder import locked
from tests import toy_task


def sweep(workdir, *flags):
    return execute(parse(toy_task.command("sweep", workdir, *flags)))


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ("optimizer=(sgd, adan)", "In the point optimizer=adan: Unknown optimizer"),
        ("schedule.warmup=(0.1, 10)", "warmup is a fraction"),
        ("devices=(1, 3)", "does not divide evenly"),
    ],
)
def test_one_bad_point_stops_the_sweep_before_any_starts(tmp_path, capsys, grid, message):
    assert sweep(tmp_path / "sweep", f"--grid={grid}") == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "sweep").exists()


def test_a_failed_point_does_not_stop_the_rest_and_a_rerun_does_only_what_is_left(
    tmp_path, capsys, monkeypatch
):
    workdir, flags = tmp_path / "sweep", ["--grid=seed=(0, 1)", "--config.steps=2"]
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "cache"))
    with locked(workdir / "seed=0"):
        assert sweep(workdir, *flags) == 1
    assert "1 failed, 1 finished." in capsys.readouterr().out
    assert "Another process" in (workdir / "seed=0" / "train.log").read_text()
    compiled = sorted((tmp_path / "cache").glob("jit_advance*"))

    assert sweep(workdir, *flags, "--dry_run") == 0
    assert capsys.readouterr().out.split() == ["pending", "seed=0", "finished", "seed=1"]
    log = (workdir / "seed=1" / "train.log").read_text()
    assert sweep(workdir, *flags) == 0
    assert (workdir / "seed=1" / "train.log").read_text() == log
    assert len(compiled) == 1
    assert sorted((tmp_path / "cache").glob("jit_advance*")) == compiled

    assert sweep(workdir, *flags, "--config.batch_size=2") == 2
    assert "different config" in capsys.readouterr().err


STAND_IN = """
import json, os, pathlib, signal, sys, time
folder = pathlib.Path(sys.argv[-1].removeprefix("--workdir="))
signal.signal(signal.SIGTERM, lambda *_: sys.exit(75))
(folder / "seen").write_text(json.dumps([os.getpid(), os.environ.get("CUDA_VISIBLE_DEVICES")]))
while not all((folder.parent / name / "seen").exists() for name in "ab"):
    time.sleep(0.01)
if os.environ["MODE"] == "interrupt":
    if folder.name == "a":
        os.kill(os.getppid(), signal.SIGINT)
    time.sleep(600)
"""


def stand_ins(root, slots):
    """Three points, of which the first two wait for each other."""
    folders = [root / name for name in "abc"]
    for folder in folders:
        folder.mkdir()
    return run_points(folders, [sys.executable, "-c", STAND_IN], slots)


def seen(folder: Path):
    return json.loads((folder / "seen").read_text())


def test_parallel_points_run_at_once_each_on_its_own_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("MODE", "finish")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    ends = dict(stand_ins(tmp_path, Machine("gpu", 2).slots(2)))
    assert ends == {tmp_path / name: 0 for name in "abc"}
    assert [seen(tmp_path / name)[1] for name in "ab"] == ["3", "5"]
    assert Machine("gpu", 2).slots(1) == [{}]
    assert Machine("gpu", 2).slots(3)[2]["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"


def test_ctrl_c_ends_the_running_points_and_starts_no_more(tmp_path, monkeypatch):
    monkeypatch.setenv("MODE", "interrupt")
    ends = []
    with pytest.raises(KeyboardInterrupt):
        ends.extend(stand_ins(tmp_path, [{}, {}]))
    assert sorted(ends) == [(tmp_path / name, 75) for name in "ab"]
    assert not (tmp_path / "c" / "seen").exists()
    for name in "ab":
        with pytest.raises(ProcessLookupError):
            os.kill(seen(tmp_path / name)[0], 0)


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux pins a process to cores.")
def test_parallel_points_share_out_the_cores(tmp_path, monkeypatch):
    given = []
    monkeypatch.setenv("MODE", "finish")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 4, 5})
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cores: given.append(cores))
    list(stand_ins(tmp_path, [{}, {}]))
    assert given[:2] == [[0, 4], [1, 5]]
