"""Runs a sweep's points on this machine, each in a process of its own."""

import contextlib
import dataclasses
import os
import re
import subprocess
import sys
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from softmax_lab.errors import ExitCode, require
from softmax_lab.studies.sweep import LOG, POINT
from softmax_lab.training.loop import stop_requests
from softmax_lab.training.memory import DeviceMemory

_PROBE = """
import jax
from softmax_lab.cli import process
with process.warnings_as_lines():
    memory = (jax.devices()[0].memory_stats() or {}).get("bytes_limit", 0)
    print(jax.default_backend(), jax.device_count(), memory)
"""


@dataclasses.dataclass(frozen=True)
class Machine:
    """The devices that a new process sees, and the bytes of each, which for a CPU are 0."""

    platform: str
    devices: int
    memory: int = 0

    @classmethod
    def probe(cls) -> "Machine":
        """Asks a new process, since this one would hold on to the devices that it had opened."""
        answer = subprocess.run([sys.executable, "-c", _PROBE], capture_output=True, text=True)
        require(answer.returncode == 0, f"JAX cannot start: {answer.stderr.strip()[-300:]}")
        for notice in re.findall("^Warning: (.*)", answer.stderr, re.MULTILINE):
            warnings.warn(notice, stacklevel=2)
        platform, devices, memory = answer.stdout.split()[-3:]
        return cls(platform, int(devices), int(memory))

    def room(self, parallel: int) -> DeviceMemory:
        """The devices that each of `parallel` points sees."""
        return DeviceMemory.of(
            1 if self.platform == "gpu" and parallel > 1 else self.devices, self.memory
        )

    def slots(self, parallel: int) -> list[dict[str, str]]:
        """For each point that may run at once, the environment variables that give it a GPU."""
        require(parallel == 1 or self.platform != "tpu", "A TPU takes one process: --parallel=1.")
        if parallel == 1 or self.platform != "gpu":
            return [{} for _ in range(parallel)]
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = visible.split(",") if visible else [str(index) for index in range(self.devices)]
        # By default the first process on a GPU would take most of its memory.
        shared = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} if parallel > self.devices else {}
        return [{"CUDA_VISIBLE_DEVICES": gpus[i % self.devices]} | shared for i in range(parallel)]


def run_points(
    folders: Sequence[Path], command: Sequence[str], slots: Sequence[Mapping[str, str]]
) -> Iterator[tuple[Path, int]]:
    """Trains in each folder, and yields it with its exit code as it ends.

    Raises:
        KeyboardInterrupt: After SIGTERM or Ctrl-C, once the running points have saved and ended.
    """
    waiting, stopping = list(reversed(folders)), False
    running: dict[int, tuple[Path, subprocess.Popen[bytes]]] = {}
    with stop_requests() as stop_requested:
        try:
            while running or (waiting and not stopping):
                if stop_requested() and not stopping:
                    stopping = True
                    for _, process in running.values():
                        process.terminate()
                for slot, variables in enumerate(slots):
                    if slot in running and running[slot][1].poll() is not None:
                        folder, process = running.pop(slot)
                        stopped = stop_requested() and process.returncode
                        yield folder, ExitCode.INTERRUPTED if stopped else process.returncode
                    if slot not in running and waiting and not stop_requested():
                        running[slot] = waiting[-1], _start(waiting.pop(), command, variables)
                        _share_cores(running[slot][1].pid, slot, min(len(slots), len(folders)))
                time.sleep(0.05)
        finally:
            for _, process in running.values():
                process.kill()
                process.wait()
    if stopping:
        raise KeyboardInterrupt


def _start(
    folder: Path, command: Sequence[str], variables: Mapping[str, str]
) -> subprocess.Popen[bytes]:
    with (folder / LOG).open("ab") as log:
        return subprocess.Popen(
            [*command, f"--config={folder / POINT}.json", f"--workdir={folder}"],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env={**os.environ, **variables},
        )


def _share_cores(process: int, slot: int, slots: int) -> None:
    """Gives a point cores of its own, or each would start a thread for every core there is."""
    if sys.platform == "linux" and slots <= len(cores := sorted(os.sched_getaffinity(0))):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(process, cores[slot::slots])
