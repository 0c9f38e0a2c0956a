"""The flags that join one process of `train` to the others of its run."""

import argparse
import contextlib
import ipaddress
import os
import re
import socket
from collections.abc import Mapping

from softmax_lab.errors import require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    hosts = parser.add_argument_group("several hosts", "Start one process on each host.")
    hosts.add_argument("--coordinator", metavar="ADDRESS:PORT", help="where process 0 listens")
    hosts.add_argument("--num_processes", type=int, metavar="N", help="the number of processes")
    hosts.add_argument("--process_id", type=int, metavar="I", help="this process's index, from 0")
    hosts.add_argument(
        "--local_device_ids",
        metavar="I,J",
        help="this process's GPUs, where several processes share a host",
    )


def join(args: argparse.Namespace) -> None:
    """Waits for the other processes, if the flags name any."""
    coordinator, count, index = args.coordinator, args.num_processes, args.process_id
    if (coordinator, count, index, args.local_device_ids) == (None,) * 4:
        return
    host, _, port = (coordinator or "").rpartition(":")
    require(
        host
        and port.isdecimal()
        and int(port) < 2**16
        and 0 < (count or 0) < 2**31
        and index is not None
        and 0 <= index < count,
        "Several hosts need all of --coordinator=ADDRESS:PORT, --num_processes=N and "
        "--process_id=I, with I from 0 to N - 1.",
    )
    device_ids = _local_device_ids(args.local_device_ids, host, count, index, os.environ)
    if count == 1:
        require(args.local_device_ids is None, "--local_device_ids needs several processes.")
        return
    import jax

    # Where a host's own name stands for loopback, as on Debian, no other host could reach that.
    is_misleading = index == 0 and not _is_loopback(host) and _resolves_to_loopback(host)
    bind_address = f"[::]:{port}" if is_misleading else coordinator
    jax.distributed.initialize(
        coordinator,
        count,
        index,
        local_device_ids=device_ids,
        cluster_detection_method="deactivate",
        coordinator_bind_address=os.environ.get("JAX_COORDINATOR_BIND_ADDRESS", bind_address),
    )


def _local_device_ids(
    flag: str | None, host: str, count: int, index: int, environment: Mapping[str, str]
) -> list[int] | None:
    """The GPUs that this process opens. None opens all, which suits one process a host."""
    if flag is not None:
        require(re.fullmatch(r"\d+(,\d+)*", flag), "Write --local_device_ids like 0 or 2,3.")
        return [int(device) for device in flag.split(",")]
    visible = environment.get("CUDA_VISIBLE_DEVICES")
    # Under `srun --gpus-per-task`, each process sees only its own.
    is_dealt = "SLURM_GPUS_PER_TASK" in environment or "gpu" in environment.get(
        "SLURM_TRES_PER_TASK", ""
    )
    if is_dealt or environment.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    if "SLURM_LOCALID" in environment and "SLURM_STEP_NUM_NODES" in environment:
        rank = int(environment["SLURM_LOCALID"])
        neighbours = -(-count // int(environment["SLURM_STEP_NUM_NODES"]))
    elif "OMPI_COMM_WORLD_LOCAL_RANK" in environment:
        rank = int(environment["OMPI_COMM_WORLD_LOCAL_RANK"])
        neighbours = int(environment["OMPI_COMM_WORLD_LOCAL_SIZE"])
    elif _is_loopback(host) and visible is None:
        rank, neighbours = index, count
    else:
        return None
    share = len(visible.split(",")) // neighbours if visible else 1
    # With fewer GPUs in view than processes on the host, the launcher has dealt them out already.
    return list(range(rank * share, (rank + 1) * share)) if neighbours > 1 and share else None


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    return host == "localhost"


def _resolves_to_loopback(host: str) -> bool:
    with contextlib.suppress(OSError, UnicodeError):
        return _is_loopback(socket.gethostbyname(host))
    return False
