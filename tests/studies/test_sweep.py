import json
import os
import sys
from pathlib import Path

import jax
import pytest

from softmax_lab.cli.main import execute, parse
from softmax_lab.heads.registry import HEADS
from softmax_lab.studies import local_runner
from softmax_lab.studies.local_runner import Machine, run_points
from softmax_lab.training.memory import DeviceMemory
from softmax_lab.training.run_folder import locked
from tests import toy_task
from tests.registries import restore_afterwards

PROBE = Machine.probe


@pytest.fixture(autouse=True)
def four_small_cards(monkeypatch):
    monkeypatch.setattr(Machine, "probe", lambda: Machine("gpu", 4, 10**9))


@pytest.fixture
def in_process(monkeypatch):
    """Trains points in this process, with the arguments that a process of their own would get."""

    def run_here(folders, command, slots):
        for folder in folders:
            flags = f"--config={folder}/point.json", f"--workdir={folder}"
            yield folder, execute(parse([*command[3:], *flags]))

    monkeypatch.setattr(local_runner, "run_points", run_here)


def sweep(workdir, *flags):
    return execute(parse(toy_task.command("sweep", workdir, *flags)))


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ("optimizer=(sgd, adan)", "In the run optimizer=adan: Unknown optimizer"),
        ("schedule.warmup=(0.1, 10)", "warmup is a fraction"),
        ("devices=(1, 3)", "does not divide evenly"),
        ("model.width=(3, 1e30)", "In the run model.width=1e+30: model.width=1e+30 is too large"),
        ("model.width=(3, 1e8)", "its state takes 9.6 GB, of 1.0 GB"),
    ],
)
@pytest.mark.parametrize("flags", [[], ["--dry_run"]])
def test_one_bad_point_stops_the_sweep_before_any_starts(tmp_path, capsys, grid, message, flags):
    assert sweep(tmp_path / "sweep", f"--grid={grid}", *flags) == 2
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


def test_a_new_process_reports_its_devices():
    machine = PROBE()
    assert (machine.platform, machine.devices) == (jax.default_backend(), jax.device_count())
    assert machine.room(1) == DeviceMemory.here()


def test_a_point_whose_data_or_code_has_changed_is_not_skipped(
    tmp_path, capsys, monkeypatch, in_process
):
    monkeypatch.chdir(tmp_path)
    for name in ("a.txt", "mine.py", "more.py"):
        Path(name).write_text(f"name = {name!r}\n")
    flags = ['--grid=data.source=("a.txt", "./a.txt")', "--config.steps=2", "--import=mine.py"]
    assert sweep("sweep", *flags) == 0
    assert capsys.readouterr().out.count("1 finished.") == 1
    before = toy_task.contents(Path("sweep"))
    assert sweep("sweep", '--grid=data.source="./a.txt"', *flags[1:], "--import=more.py") == 0
    for name, message in [("a.txt", "data has changed"), ("mine.py", "mine.py has changed")]:
        Path(name).write_text("name = 'edited'\n")
        assert sweep("sweep", *flags) == sweep("sweep", *flags, "--dry_run") == 2
        assert message in capsys.readouterr().err
        Path(name).write_text(f"name = {name!r}\n")
    assert toy_task.contents(Path("sweep")) == before

    Path("mine.py").write_text("name = 'edited'\n")
    Path("sweep/data.source=a.txt/fingerprints.json").unlink()
    assert sweep("sweep", *flags) == 0


def test_a_point_whose_starting_run_has_changed_is_not_skipped(tmp_path, capsys, in_process):
    toy_task.train(tmp_path / "base", steps=2)
    flags = ["--grid=seed=(0,)", "--config.steps=2", f"--config.init_from={tmp_path}/base"]
    assert sweep(tmp_path / "sweep", *flags) == sweep(tmp_path / "sweep", *flags) == 0
    toy_task.train(tmp_path / "base", steps=3)
    assert sweep(tmp_path / "sweep", *flags) == 2
    assert "base has changed" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["seed=0/point.json", "seed=0/train.log", "sweep.sbatch"])
def test_a_sweep_overwrites_no_strangers_file(tmp_path, capsys, name):
    (tmp_path / "seed=0").mkdir()
    (tmp_path / name).write_text("[1, 2]")
    assert sweep(tmp_path, "--grid=seed=(0,)", "--slurm", "--dry_run") == 2
    assert "would overwrite" in capsys.readouterr().err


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


OWN_HEAD = """
import softmax_lab
from softmax_lab import heads

def mine(counts, dim):
    return heads.make("full", counts=counts, dim=dim, label_smoothing=0.1)

heads.register("mine", mine)

def get_config():
    sizes = {"steps": 1, "devices": 1, "model": "lstm(width=4, layers=1)", "batch_size": 2}
    return {"task": "language_model", "head": "mine", "data.source": "zipf(vocab_size=9)", **sizes}
"""


def test_a_variant_that_the_config_registers_is_passed_on_and_watched(
    tmp_path, monkeypatch, capsys
):
    def run_anew(folders, command, slots):
        for folder in folders:
            with pytest.MonkeyPatch.context() as patch:
                restore_afterwards(patch)
                del HEADS._functions["mine"]
                flags = f"--config={folder}/point.json", f"--workdir={folder}"
                yield folder, execute(parse([*command[3:], *flags]))

    restore_afterwards(monkeypatch)
    monkeypatch.setattr(local_runner, "run_points", run_anew)
    (config := tmp_path / "own.py").write_text(OWN_HEAD)
    flags = f"--config={config}", f"--workdir={tmp_path / 'sweep'}", "--grid=seed=(0,)"
    assert execute(parse(["sweep", *flags])) == 0
    del sys.modules["imported_own"]

    flags = f"--config={config}", f"--workdir={tmp_path / 'run'}"
    assert execute(parse(["train", *flags])) == 0
    config.write_text(OWN_HEAD.replace("0.1", "0.9"))
    assert execute(parse(["train", *flags, "--config.steps=2"])) == 2
    assert "own.py has changed" in capsys.readouterr().err
