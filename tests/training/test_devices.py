import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time

import jax
import numpy as np
import pytest

import softmax_lab
from softmax_lab.tasks.config import read_settings
from softmax_lab.training.metrics import read_rows
from softmax_lab.training.plan import make_plan
from softmax_lab.training.run_folder import RunFolder
from softmax_lab.training.saved_run import open_run
from tests import toy_task


def plan(config, folder):
    return make_plan(read_settings(config), RunFolder(folder))


def losses(workdir):
    rows = read_rows(workdir / "metrics.jsonl")
    return [(row["step"], row["train/loss"]) for row in rows if "train/loss" in row]


@pytest.mark.parametrize(
    ("overrides", "data", "vocab"),
    [
        ({"batch_size": 8}, 4, 1),
        ({"batch_size": 6}, 3, 1),
        ({"batch_size": 5}, 1, 1),
        ({"batch_size": 4, "replicas": 2}, 2, 1),
        ({"batch_size": 6, "table_shards": 2}, 2, 2),
        ({"batch_size": 5, "table_shards": 8}, 1, 4),
    ],
)
def test_the_default_is_the_most_devices_that_divide_the_work(tmp_path, overrides, data, vocab):
    placement = plan(toy_task.config(devices=0, **overrides), tmp_path).placement
    assert (placement.data, placement.vocab) == (data, vocab)
    assert ("not 8-fold as asked" in str(placement)) == (overrides.get("table_shards") == 8)


def test_a_checkpoint_from_four_devices_goes_on_on_one(unbroken, tmp_path):
    assert toy_task.train(tmp_path, table_shards=2, devices=4, steps=8)["devices"] == 4
    assert toy_task.train(tmp_path, table_shards=2, devices=1)["devices"] == 1
    np.testing.assert_allclose(losses(tmp_path), losses(unbroken), rtol=1e-4)
    found, expected = (open_run(run).params["table"]["rows"] for run in (tmp_path, unbroken))
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(("head", "optimizer"), [("full", "adam"), ("sampled", "lazy_adam")])
def test_with_sharded_tables_no_device_holds_a_whole_one(tmp_path, head, optimizer):
    size, width = 200_000, 32
    overrides = {
        "head": head,
        "optimizer": optimizer,
        "model": f"feed_forward(width={width})",
        "data.source": f"zipf(vocab_size={size})",
        "context": 4,
        "batch_size": 4,
        "table_shards": 4,
    }
    planned = plan(softmax_lab.load_config("lm_quickstart", overrides), tmp_path)
    tables = [leaf for leaf in jax.tree.leaves(planned.shapes) if leaf.shape[:1] == (size,)]
    assert len(tables) == 9  # Two embeddings and the bias, each with two moments.
    assert all(leaf.sharding.shard_shape(leaf.shape)[0] == size // 4 for leaf in tables)
    with planned.placement.active():
        program = planned.step.lower().compile().as_text()
    assert f"f32[{size // 4},{width}]" in program
    assert f"f32[{size},{width}]" not in program
    assert f",{size}]" not in program


@contextlib.contextmanager
def two_hosts(workdir, *flags):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    flags += (f"--coordinator={coordinator}", "--num_processes=2", "--config.devices=0")
    command = [sys.executable, "-m", "softmax_lab", *toy_task.command("train", workdir, *flags)]
    env = {**os.environ, "JAX_NUM_CPU_DEVICES": "2", "XDG_CACHE_HOME": str(workdir.parent)}
    with contextlib.ExitStack() as stack:
        hosts = []
        for index in range(2):
            log = stack.enter_context((workdir.parent / f"host{index}.log").open("w"))
            arguments = [*command, f"--process_id={index}"]
            host = subprocess.Popen(arguments, env=env, stdout=log, stderr=log)
            hosts.append(stack.enter_context(host))
            stack.callback(host.kill)
        yield hosts


def test_two_hosts_match_one_device_write_once_and_stop_together(unbroken, tmp_path):
    workdir = tmp_path / "run"
    with two_hosts(workdir, "--config.table_shards=2", "--config.steps=1e6") as hosts:
        while len(losses(workdir)) < 6 and all(host.poll() is None for host in hosts):
            time.sleep(0.05)
        hosts[1].send_signal(signal.SIGTERM)
        assert [host.wait() for host in hosts] == [75, 75], (tmp_path / "host0.log").read_text()
    np.testing.assert_allclose(losses(workdir)[:6], losses(unbroken), rtol=1e-4)
    assert len(list(workdir.glob("events.*"))) == 1
    assert "4 of 4 devices (cpu) of 2 hosts" in (tmp_path / "host0.log").read_text()
    assert "Training" not in (tmp_path / "host1.log").read_text()

    step = json.loads((workdir / "summary.json").read_text())["step"]
    assert toy_task.train(workdir, table_shards=2, steps=step)["status"] == "finished"
