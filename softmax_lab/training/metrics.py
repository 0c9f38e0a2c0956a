"""Metrics as plain numbers, and the JSON Lines files that hold them."""

import contextlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from softmax_lab.training.run_folder import SCORES, replace_file, to_json

Row = dict[str, Any]


def split_replicas(values: Mapping[str, Any], diverged: Any) -> tuple[Row, Row]:
    """Each metric's mean over the replicas that have not diverged, and its value for each one."""
    means, replicas, alive = {}, {}, ~np.asarray(diverged, bool)
    for name, value in values.items():
        value = np.asarray(value)
        if value.ndim == 0:
            means[name] = value.item()
        else:
            means[name] = value[alive].mean(dtype=np.float64).item() if alive.any() else np.nan
            replicas[name] = np.where(alive, value, np.nan).tolist()
    return means, replicas


def lacks_a_score(values: Mapping[str, Any]) -> np.ndarray:
    """Whether a validation or test score is NaN: one answer, or one for each replica."""
    lacking = [np.isnan(value) for name, value in values.items() if name.startswith(SCORES)]
    return np.any(np.broadcast_arrays(False, *lacking), axis=0)


def append_row(file: Path, row: Row) -> None:
    """Adds a line."""
    with file.open("a", encoding="utf-8") as stream:
        stream.write(to_json(row) + "\n")


def read_rows(file: Path) -> list[Row]:
    """The rows of a file, less any line that a crash has torn."""
    rows = []
    for line in file.read_bytes().splitlines() if file.exists() else ():
        with contextlib.suppress(ValueError):
            rows.append(json.loads(line))
    return [row for row in rows if isinstance(row, dict) and "step" in row]


def keep_rows(file: Path, wanted: Callable[[Row], bool]) -> list[Row]:
    """Drops the other rows from a file, and returns these."""
    rows = list(filter(wanted, read_rows(file)))
    if file.exists():
        replace_file(file, "".join(to_json(row) + "\n" for row in rows))
    return rows
