"""The batch script runs in a real bash here, with small programs standing in for Slurm's."""

import json
import os
import subprocess
import sys

import pytest

from softmax_lab.cli.main import execute, parse
from softmax_lab.studies.slurm import job_script
from tests import toy_task

TRAIN = """
import os, pathlib, signal, sys, time
signal_name, progress, _, workdir = sys.argv[1:]
run = pathlib.Path(workdir.removeprefix("--workdir="))
def save(*_):
    if progress == "saves":
        (run / "checkpoints" / "7").mkdir(parents=True)
    sys.exit(75)
signal.signal(signal.SIGTERM, save)
os.kill(os.getppid(), getattr(signal, signal_name))
time.sleep(600)
"""


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """The file in which `sbatch` and `scontrol` note their arguments."""
    for name in ("sbatch", "scontrol"):
        (tmp_path / name).write_text(f'#!/bin/sh\necho {name} "$@" >> "$CALLS"\necho 42\n')
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("CALLS", str(tmp_path / "calls"))
    (tmp_path / "calls").touch()
    return tmp_path / "calls"


@pytest.mark.parametrize(
    ("signal", "progress", "expected"),
    [
        ("SIGUSR1", "saves", "scontrol requeue 42_1\n"),
        ("SIGUSR1", "is stuck", ""),  # Requeueing would go on for ever.
        ("SIGTERM", "saves", ""),  # After scancel, the job must stay cancelled.
    ],
)
def test_only_the_time_limit_requeues(tmp_path, calls, signal, progress, expected):
    workdir = tmp_path / "it's $(touch ran) `touch ran` {x}\n#SBATCH"
    (workdir / "b").mkdir(parents=True)
    command = [sys.executable, "-c", TRAIN, signal, progress]
    script = job_script(["a", "b"], workdir, command, parallel=None)
    env = {**os.environ, "SLURM_ARRAY_JOB_ID": "42", "SLURM_ARRAY_TASK_ID": "1"}
    assert subprocess.run(["bash", "-c", script], env=env, cwd=tmp_path).returncode == 75
    assert calls.read_text() == expected
    assert (workdir / "b" / "checkpoints").exists() == (progress == "saves")
    assert not (tmp_path / "ran").exists()


def test_a_sweep_is_submitted_as_one_array_of_frozen_configs(tmp_path, calls, capsys):
    flags = ["--grid=seed=(0, 1, 2)", "--slurm", "--parallel=2", "--sbatch=--time=5 -p short"]
    assert execute(parse(toy_task.command("sweep", tmp_path / "5%j", *flags))) == 0
    assert "Submitted 3 of 3 runs as the job array 42." in capsys.readouterr().out
    output = f"--output={tmp_path}/5%%j/slurm-%A.log"
    assert calls.read_text() == f"sbatch --parsable {output} --time=5 -p short sweep.sbatch\n"
    script = (tmp_path / "5%j" / "sweep.sbatch").read_text()
    assert "#SBATCH --array=0-2%2\n" in script
    assert f"--import={toy_task.__file__}" in script
    assert json.loads((tmp_path / "5%j" / "seed=2" / "point.json").read_text())["seed"] == 2
