import json
import os
import shlex
import signal
import subprocess
import sys
import time

import pytest

from softmax_lab.cli.main import COMMANDS, execute, parse
from softmax_lab.cli.process import configure_libraries
from softmax_lab.tasks.config import bundled_configs
from tests import toy_task

PROGRAM = [sys.executable, "-m", "softmax_lab"]


def run(*arguments):
    return execute(parse(list(map(str, arguments))))


def test_train_ends_with_metrics_a_harmless_sample_and_a_quoted_command(tmp_path, capsys):
    workdir = tmp_path / "my run; $(x)"
    assert run(*toy_task.command("train", workdir, "--config.steps=2")) == 0
    lines = capsys.readouterr().out.splitlines()
    error = json.loads((workdir / "summary.json").read_text())["metrics"]["test/error"]
    assert ["test/error", f"{error:.5g}"] in [line.split() for line in lines]
    assert r"sample: <b>*plain*</b> [red]\x1b[2J" in lines
    assert shlex.split(lines[-1]) == ["tensorboard", "--logdir", str(workdir)]

    assert run("evaluate", f"--workdir={workdir}") == 0
    assert f"{error:.5g}" in capsys.readouterr().out
    assert run("generate", f"--workdir={workdir}", "--prompt=a") == 2
    assert "generates no text" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["extra"], "Stray argument 'extra'"),
        (["--steps=3"], "--config.KEY=VALUE"),
        (["--config.steps", "3"], "--config.steps=VALUE"),
        (["--config.freeze_offset"], "--config.freeze_offset=VALUE"),
        (["--config.stepz=3"], "Did you mean 'steps'"),
        (["--config=nothing"], "Unknown config 'nothing'"),
        (["--config.model=tabel"], "Did you mean 'table'"),
        (["--config.model.widht=2"], "Did you mean 'width'"),
        (["--config.devices=3"], "batch_size=4 does not divide evenly over devices=3"),
        (["--config.devices=64"], "JAX sees 4"),
        (["--import=missing.py"], "there is none at missing.py"),
        (["--num_processes=2"], "need all of --coordinator"),
        (["--config.microbatches=3"], "microbatches=3 must divide batch_size=4"),
        (["--workdir=scheme:/bucket/run"], "is a URL"),
        (["--workdir="], "Name a folder"),
        (["--workdir=scheme://bucket/run"], "is a URL"),
    ],
)
def test_a_mistake_gets_a_message_and_no_folder(tmp_path, capsys, flags, message):
    assert run(*toy_task.command("train", tmp_path / "run", *flags)) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_a_command_without_a_config_refuses_overrides(tmp_path, capsys):
    assert run("report", str(tmp_path), "--config.steps=1") == 2
    assert "Stray argument" in capsys.readouterr().err
    assert run("evaluate", f"--workdir={tmp_path}") == 2
    assert "There is no run" in capsys.readouterr().err


def test_divergence_and_an_unwritable_folder_have_codes_of_their_own(tmp_path, capsys):
    assert run(*toy_task.command("train", tmp_path / "run", "--config.nan_at=0")) == 3
    assert "diverged at step 1" in capsys.readouterr().err
    assert run(*toy_task.command("train", tmp_path / "run" / "config.json" / "inside")) == 1
    assert "free space and permissions" in capsys.readouterr().err


def test_a_warning_is_one_line_and_stops_nothing_even_where_warnings_are_errors(tmp_path, capsys):
    (tmp_path / "warns.py").write_text(
        "import warnings\nfor _ in 'ab': warnings.warn('seed does\\n  nothing\\x1b.')"
    )
    assert run("list", f"--import={tmp_path}/warns.py") == 0
    assert capsys.readouterr().err == "Warning: seed does nothing\\x1b.\n"


def test_a_back_end_that_cannot_start_is_a_message(tmp_path, capsys, monkeypatch):
    def devices():
        raise RuntimeError("Unable to initialize backend 'cuda': no card.")

    monkeypatch.setattr("jax.devices", devices)
    assert run(*toy_task.command("train", tmp_path / "run")) == 1
    assert capsys.readouterr().err == "Error: Unable to initialize backend 'cuda': no card.\n"


def test_the_compile_cache_leaves_xlas_own_off_for_which_a_failed_write_is_fatal(monkeypatch):
    monkeypatch.setattr(os, "environ", {"XDG_CACHE_HOME": "/cache"})
    configure_libraries()
    assert os.environ["JAX_COMPILATION_CACHE_DIR"] == "/cache/softmax_lab/compiled"
    assert os.environ["JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES"] == "none"


def test_an_imported_file_runs_once_and_its_error_names_the_line(tmp_path, capsys):
    (tmp_path / "once.py").write_text("print('imported')")
    assert run("list", *[f"--import={tmp_path}/once.py"] * 2) == 0
    listing = capsys.readouterr().out
    assert listing.count("imported\n") == 1
    assert all(f"  {name}\n" in listing for name in bundled_configs())
    assert "cosine(warmup=0.05, floor=0.0)" in listing
    assert "sampled(" in listing

    (tmp_path / "broken.py").write_text("\nimport no_such_module")
    assert run("list", f"--import={tmp_path}/broken.py") == 2
    assert "broken.py, line 2: ModuleNotFoundError" in capsys.readouterr().err


@pytest.mark.parametrize(("argument", "words"), [("--help", COMMANDS), ("list", ["sampled("])])
def test_help_and_list_work_in_any_locale_and_help_loads_no_jax(argument, words):
    command = [sys.executable, "-X", "importtime", "-m", "softmax_lab", argument]
    env = {**os.environ, "PYTHONIOENCODING": "ascii"}
    answer = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    assert all(word in answer.stdout for word in words)
    imported = {line.rpartition("|")[2].strip() for line in answer.stderr.splitlines()}
    assert "absl.app" in imported
    assert "matplotlib" not in imported and ("jax" not in imported or argument == "list")


def test_the_listing_has_the_built_in_variants_and_the_users(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from softmax_lab import formal\nformal.register_language('mine', lambda bits: bits[0])"
    )
    shown = subprocess.check_output([*PROGRAM, "list", f"--import={tmp_path}/mine.py"], text=True)
    assert "\n  mine\n" in shown and "\n  tree(kind=huffman)\n" in shown


FAILING_PLUG_IN = "def initialize():\n    raise RuntimeError('Unable to load\\ncuDNN.')"


def test_a_process_reports_a_failed_gpu_in_one_line_and_saves_on_sigterm(tmp_path):
    flags = ["--config.steps=1e9", "--config.eval_every=1e9", "--config.checkpoint_every=1e9"]
    command = [*PROGRAM, *toy_task.command("train", tmp_path / "run", *flags)]
    (tmp_path / "jax_plugins").mkdir()
    (tmp_path / "jax_plugins" / "card.py").write_text(FAILING_PLUG_IN)
    env = {**os.environ, "XDG_CACHE_HOME": str(tmp_path), "PYTHONPATH": str(tmp_path)}
    env["JAX_PLATFORMS"] = ""
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not (tmp_path / "run" / "metrics.jsonl").exists():
            time.sleep(0.05)
        process.send_signal(signal.SIGTERM)
        *warnings, first, _bar, last = process.communicate()[1].splitlines()
    (checkpoint,) = (tmp_path / "run" / "checkpoints").iterdir()
    assert process.returncode == 75
    assert all(line.startswith("Warning: ") for line in warnings)
    assert sum("Unable to load cuDNN" in line for line in warnings) == 1
    assert first == "Training on 1 of 4 devices (cpu)."
    assert last.startswith(f"Interrupted and saved at step {checkpoint.name}.")
