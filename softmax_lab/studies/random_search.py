"""Seeded random search (Bergstra and Bengio, 2012)."""

import random
from collections.abc import Mapping, Sequence
from typing import Any

from softmax_lab.errors import require
from softmax_lab.studies.points import MAX_POINTS
from softmax_lab.variants import Registry


def uniform(quantile: float, *, low: float, high: float) -> float:
    """Any number between the two is as likely as any other."""
    require(low < high, f"uniform needs low < high, not {low} and {high}.")
    return _round_within(low + quantile * (high - low), low, high)


def log_uniform(quantile: float, *, low: float, high: float) -> float:
    """Each factor of ten between the two is as likely as any other."""
    require(0 < low < high, f"log_uniform needs 0 < low < high, not {low} and {high}.")
    return _round_within(low * (high / low) ** quantile, low, high)


DISTRIBUTIONS: Registry[float] = Registry(
    "distribution", {"uniform": uniform, "log_uniform": log_uniform}
)


def random_search(
    space: Mapping[str, str | Sequence[Any]], *, count: int, seed: int = 0
) -> list[dict[str, Any]]:
    """Points for a config's `get_sweep()` to return.

    Each key has a stream of its own, so raising `count` keeps the points that have already run.

    Args:
        space: For each config key, a list or range to choose from, or a call string:
            `"uniform(low=0, high=0.5)"` or `"log_uniform(low=1e-4, high=1e-2)"`. Numbers are
            rounded to four digits.
        count: How many points to draw.
        seed: Another seed gives other points.
    """
    require(1 <= count <= MAX_POINTS, f"count must be from 1 to {MAX_POINTS:,}, not {count}.")
    points: list[dict[str, Any]] = [{} for _ in range(count)]
    for key, choices in space.items():
        require(len(choices), f"There are no values of {key} to choose from.")
        # Of all the generator's methods, Python promises never to change only `random`.
        stream = random.Random(f"{seed} {key}")
        for point in points:
            if isinstance(choices, str):
                point[key] = DISTRIBUTIONS.bind(choices)(stream.random())
            else:
                point[key] = choices[int(stream.random() * len(choices))]
    return points


def _round_within(value: float, low: float, high: float) -> float:
    return min(max(float(f"{value:.4g}"), low), high)
