"""Times contenders in turns, with a large matrix product among them as the ceiling."""

import platform
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from experiments.sizes import size
from softmax_lab.studies.head_timing import Work

SIDE = size(2048, toy=64)

Contenders = dict[str, Work | Callable[[], float]]
Ratios = dict[str, tuple[str, str]]
"""For each name, whose time is divided by whose. A name that ends in * stands for its fastest."""


def race(contenders: Contenders, ratios: Ratios, rounds: int) -> dict[str, Any]:
    """Each time and ratio as its median over the rounds, its least and its most."""
    square, product = jnp.ones((SIDE, SIDE)), jax.jit(jnp.matmul)
    runs = {name: c.run if isinstance(c, Work) else c for name, c in contenders.items()}
    losses = {name: run() for name, run in runs.items()}
    runs["matmul"] = lambda: float(product(square, square)[0, 0])
    times: dict[str, list[float]] = {name: [] for name in runs}
    runs["matmul"]()
    for _ in range(rounds):
        for name, run in runs.items():
            time.sleep(0.02)  # Lets the other library's threads stop spinning.
            own: list[float] = []
            while len(own) < 3 and sum(own) < 0.2:
                start = time.perf_counter()
                run()
                own.append(time.perf_counter() - start)
            times[name].append(statistics.median(own))

    def of(name: str) -> np.ndarray:
        matches = [own for own in times if own.startswith(name[:-1])] if "*" in name else [name]
        return np.array(min((times[own] for own in matches), key=statistics.median))

    def spread(values: np.ndarray) -> list[float]:
        return [round(float(value), 2) for value in np.quantile(values, [0.5, 0, 1])]

    works = {name: c for name, c in contenders.items() if isinstance(c, Work)}
    return {
        "rounds": rounds,
        "matmul_gflops": spread(2e-9 * SIDE**3 / of("matmul")),
        "milliseconds": {name: spread(1e3 * of(name)) for name in contenders},
        "ratios": {name: spread(of(a) / of(b)) for name, (a, b) in ratios.items()},
        "temporary_mb": {name: round(w.temporary_bytes / 1e6, 1) for name, w in works.items()},
        "first_loss": {name: round(loss, 5) for name, loss in losses.items()},
    }


def device() -> str:
    """What the times were measured on."""
    if jax.default_backend() != "cpu":
        return jax.devices()[0].device_kind
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    return f"{len(names)} cores of {names[0]}" if names else platform.processor()
