import contextlib
import dataclasses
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
from softmax_lab.tasks.task import Task
from softmax_lab.training.devices import choose_placement
from softmax_lab.training.plan import lower_step, make_plan
from softmax_lab.training.resuming import open_run
from softmax_lab.training.run_folder import RunFolder, read_rows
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
        ({"batch_size": 12, "microbatches": 2}, 3, 1),
        ({"batch_size": 4, "replicas": 2}, 2, 1),
        ({"batch_size": 6, "table_shards": 2}, 2, 2),
        ({"batch_size": 5, "table_shards": 8}, 1, 4),
    ],
)
def test_the_default_is_the_most_devices_that_divide_the_work(tmp_path, overrides, data, vocab):
    placement = plan(toy_task.config(devices=0, **overrides), tmp_path).placement
    assert (placement.data, placement.vocab) == (data, vocab)
    assert ("table_shards=8 does not divide" in str(placement)) == (
        overrides.get("table_shards") == 8
    )


@dataclasses.dataclass(frozen=True)
class StandIn:
    """What JAX reads of a GPU or a TPU chip when it makes a mesh."""

    id: int
    platform: str
    device_kind: str
    process_index: int = 0
    slice_index: int = 0
    coords: tuple[int, ...] = (0, 0, 0)
    core_on_chip: int = 0


def gpus(hosts, each):
    """Each host is a slice. Their ids interleave, which nothing forbids."""
    return [StandIn(i, "gpu", "H100", i % hosts, i % hosts) for i in range(hosts * each)]


def chips(slices=1):
    return [
        StandIn(8 * s + i, "tpu", "TPU v5 lite", s, s, (i % 2, i // 2, 0))
        for s in range(slices)
        for i in range(8)
    ]


def place(devices, /, *, replicas=None, table_shards=1, **overrides):
    functions = dict.fromkeys(["init", "batch", "loss_and_grad", "evaluate"])
    task = Task(**functions, tokens_per_step=1, replicas=replicas, table_shards=table_shards)
    return choose_placement(read_settings(toy_task.config(devices=0), overrides), task, devices)


@pytest.mark.parametrize(
    ("devices", "options", "shape"),
    [
        (gpus(2, 8), {"batch_size": 32}, {"data": 16}),
        (gpus(2, 4), {"batch_size": 32, "table_shards": 4}, {"data": 2, "vocab": 4}),
        (gpus(4, 1), {"replicas": 20}, {"data": 4}),
        (chips(), {"batch_size": 20}, {"data": 5}),
        (chips(), {"batch_size": 21}, {"data": 7}),
        (chips(), {"replicas": 3}, {"data": 3}),
        (chips(2), {"batch_size": 32, "table_shards": 2}, {"data": 8, "vocab": 2}),
    ],
)
def test_a_mesh_spans_slices_and_any_number_of_chips(devices, options, shape):
    mesh = place(devices, **options).mesh
    assert dict(mesh.shape) == shape
    assert len(set(mesh.devices.flat)) == mesh.size
    for shards_of_a_table in mesh.devices.reshape(shape["data"], -1):
        assert len({device.slice_index for device in shards_of_a_table}) == 1


def test_hosts_are_not_advised_to_leave_devices_out():
    with pytest.raises(ValueError, match=r"Make batch_size a multiple of 16\.$"):
        place(gpus(2, 8), batch_size=20)
    with pytest.raises(ValueError, match="Hosts use all 16 devices"):
        place(gpus(2, 8), batch_size=20, devices=4)


def test_a_step_is_lowered_for_the_devices_that_are_given():
    chosen = jax.devices()[2:]
    compiled = lower_step(read_settings(toy_task.config(devices=0)), chosen).compile()
    assert compiled.output_shardings[0].carry.device_set == set(chosen)
    assert "all-reduce" in compiled.as_text()


def test_a_checkpoint_from_four_devices_goes_on_on_one(unbroken, tmp_path):
    assert toy_task.train(tmp_path, table_shards=2, devices=4, steps=8)["devices"] == 4
    assert toy_task.train(tmp_path, table_shards=2, devices=1)["devices"] == 1
    np.testing.assert_allclose(losses(tmp_path), losses(unbroken), rtol=1e-4)
    found, expected = (open_run(run).params["table"]["rows"] for run in (tmp_path, unbroken))
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(("head", "optimizer"), [("full", "adam"), ("sampled", "lazy_adam")])
def test_with_sharded_tables_no_device_holds_a_whole_one(tmp_path, head, optimizer):
    size, width = 50_000, 32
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
    workdir = tmp_path / "[run]"  # Each host reaches such a folder by a link of its own.
    flags = "--config.table_shards=2", "--config.streamed=True", "--config.steps=1e6"
    with two_hosts(workdir, *flags) as hosts:
        while len(losses(workdir)) < 6 and all(host.poll() is None for host in hosts):
            time.sleep(0.05)
        hosts[1].send_signal(signal.SIGTERM)
        assert [host.wait() for host in hosts] == [75, 75], (tmp_path / "host0.log").read_text()
    np.testing.assert_allclose(losses(workdir)[:6], losses(unbroken), rtol=1e-4)
    assert len(list(workdir.glob("events.*"))) == 1
    assert "4 of 4 devices (cpu) of 2 hosts" in (tmp_path / "host0.log").read_text()
    assert "Training" not in (tmp_path / "host1.log").read_text()

    step = json.loads((workdir / "summary.json").read_text())["step"]
    assert (
        toy_task.train(workdir, table_shards=2, streamed=True, steps=step)["status"] == "finished"
    )
