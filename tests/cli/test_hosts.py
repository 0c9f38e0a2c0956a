"""What each process tells JAX. Nothing here opens a socket or looks a name up."""

import os
import socket

import jax
import pytest

from softmax_lab.cli import hosts
from softmax_lab.cli.main import parse
from softmax_lab.errors import InputError

NAMES = {"debian": "127.0.1.1", "node": "192.0.2.1", "192.0.2.1": "192.0.2.1"}
SLURM = {"SLURM_LOCALID": "1", "SLURM_STEP_NUM_NODES": "2"}


@pytest.fixture
def join(monkeypatch):
    told = {}
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **options: told.update(options))
    monkeypatch.setattr(socket, "gethostbyname", NAMES.__getitem__)

    def join(host, *flags, count=4, index=0, **environment):
        flags += f"--coordinator={host}:9", f"--num_processes={count}", f"--process_id={index}"
        args = parse(["train", "--config=any", "--workdir=any", *flags])
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", environment)
            hosts.join(args)
        assert told["cluster_detection_method"] == "deactivate"
        return told

    return join


@pytest.mark.parametrize(
    ("host", "address"),
    [
        ("debian", "[::]:9"),
        ("node", "node:9"),
        ("192.0.2.1", "192.0.2.1:9"),
        ("127.0.0.1", "127.0.0.1:9"),
        ("localhost", "localhost:9"),
        ("[::1]", "[::1]:9"),
    ],
)
def test_the_coordinator_listens_where_the_others_can_reach_it_and_no_wider(join, host, address):
    assert join(host)["coordinator_bind_address"] == address
    assert join(host, JAX_COORDINATOR_BIND_ADDRESS="mine:9")["coordinator_bind_address"] == "mine:9"


@pytest.mark.parametrize(
    ("host", "environment", "expected"),
    [
        ("node", {}, None),
        ("localhost", {}, [3]),
        ("localhost", {"CUDA_VISIBLE_DEVICES": "5"}, None),
        ("localhost", {"JAX_LOCAL_DEVICE_IDS": "0,1"}, None),
        ("node", SLURM, [1]),
        ("node", SLURM | {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, [2, 3]),
        ("node", SLURM | {"CUDA_VISIBLE_DEVICES": "1"}, None),
        ("node", SLURM | {"CUDA_VISIBLE_DEVICES": "0,1,2,3", "SLURM_GPUS_PER_TASK": "4"}, None),
        ("node", {"SLURM_LOCALID": "0", "SLURM_STEP_NUM_NODES": "4"}, None),
        ("node", {"OMPI_COMM_WORLD_LOCAL_RANK": "1", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, [1]),
    ],
)
def test_processes_that_share_a_host_open_gpus_of_their_own(join, host, environment, expected):
    assert join(host, index=3, **environment)["local_device_ids"] == expected
    assert join(host, "--local_device_ids=4,6", **environment)["local_device_ids"] == [4, 6]


@pytest.mark.parametrize(
    ("flags", "options"),
    [(["--local_device_ids=a"], {}), ([], {"index": 4}), ([], {"count": 10**30})],
)
def test_flags_that_name_no_cluster_are_refused(join, flags, options):
    with pytest.raises(InputError):
        join("node", *flags, **options)
