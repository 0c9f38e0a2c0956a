"""The longest length at which each variant still holds, on each task of a sweep.

Where a variant was trained on a task at several learning rates, its first seeds are validation
seeds. They choose the rate by their loss at the training length, and only the others are shown.
"""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from softmax_lab.errors import require
from softmax_lab.studies.estimates import ROUNDING, estimate
from softmax_lab.studies.groups import Group, Run, group_runs, telling_keys
from softmax_lab.studies.labels import label

HOLDS = 0.9
"""A variant holds at a length if more than half of its seeds reach this accuracy there."""
VALIDATION_SEEDS = 2
CURVE = "test/accuracy_by_length"
_NAMES = {
    "attention.scaling": "",
    "attention.normalizer": "",
    "model": "model=",
    "model.positions": "positions=",
}
"""The settings that name a variant, each with the prefix of its value."""
_BASELINE = {
    "model": ("transformer", "causal_transformer", "set_reader"),
    "model.positions": ("alibi",),
}
"""The values that the length study's baseline has, which a variant's name leaves out."""


@dataclasses.dataclass(frozen=True)
class Cell:
    """One variant on one task, at its chosen learning rate.

    Attributes:
        run: One of its runs, for the settings that they share.
        accuracies: By rising length, each shown seed's accuracy. A seed that diverged has 0.
        is_tuned: Whether validation seeds were left out of those.
    """

    task: str
    variant: str
    run: Run
    accuracies: Mapping[int, Sequence[float]]
    is_tuned: bool

    @property
    def longest(self) -> int | None:
        """The last length before the first at which the variant fails; None if it did not learn."""
        if estimate(shortest := self.accuracies[min(self.accuracies)]).solved <= len(shortest) / 2:
            return None
        medians = {n: statistics.median_low(seeds) for n, seeds in self.accuracies.items()}
        holding = itertools.takewhile(lambda n: medians[n] >= HOLDS - ROUNDING, medians)
        return max(holding, default=None)


def cells(runs: Sequence[Run]) -> list[Cell]:
    """A cell for each task and variant that has a finished run with a curve over lengths."""
    by_task: dict[str, list[Run]] = {}
    for run in runs:
        if run.summary["status"] == "finished" and CURVE in run.summary["curves"]:
            by_task.setdefault(_task(run), []).append(run)
    require(
        by_task,
        f"--longest needs finished runs that have the curve {CURVE}, such as those of the configs "
        "sweep_length, formal or recall.",
    )
    found = []
    for task, own in sorted(by_task.items()):
        groups, _ = group_runs(own)
        candidates: dict[str, list[Group]] = {}
        for group, variant in zip(groups, _variants(groups), strict=True):
            candidates.setdefault(variant, []).append(group)
        # If any variant is tuned, all leave out the same seeds, so that they stay paired.
        skipped = VALIDATION_SEEDS if len(candidates) < len(groups) else 0
        found += [_cell(task, name, rates, skipped) for name, rates in candidates.items()]
    return found


def table(found: Sequence[Cell]) -> list[list[str]]:
    """A row for each variant and a column for each task, under the lengths that were tested."""
    tasks = list(dict.fromkeys(cell.task for cell in found))
    longest = {(cell.variant, cell.task): _length(cell.longest) for cell in found}
    tested = [[n for cell in found if cell.task == task for n in cell.accuracies] for task in tasks]
    return [
        ["Variant", *tasks],
        *(
            [variant, *(longest.get((variant, task), "not run") for task in tasks)]
            for variant in sorted({cell.variant for cell in found})
        ),
        ["Shortest tested", *(_length(min(lengths)) for lengths in tested)],
        ["Longest tested", *(_length(max(lengths)) for lengths in tested)],
    ]


def _cell(task: str, variant: str, rates: Sequence[Group], skipped: int) -> Cell:
    def validation_loss(group: Group) -> float:
        losses = _by_seed(group, lambda run: run.summary["replicas"]["valid/bits"], math.inf)
        return sum(losses[:skipped])

    chosen = min(rates, key=validation_loss)
    accuracies = {
        int(n): _by_seed(chosen, lambda run, n=n: run.summary["curves"][CURVE][n], 0.0)[skipped:]
        for n in sorted(chosen.runs[0].summary["curves"][CURVE], key=int)
    }
    require(
        all(accuracies.values()),
        f"{VALIDATION_SEEDS} seeds choose the learning rate, which leaves none to show for "
        f"{variant} on {task}. Train with more replicas or seeds.",
    )
    return Cell(task, variant, chosen.runs[0], accuracies, is_tuned=skipped > 0)


def _by_seed(group: Group, read: Any, if_diverged: float) -> list[float]:
    """What `read(run)` holds for each replica, in order of seed and replica."""
    return [
        if_diverged if value is None or replica in run.summary["diverged_replicas"] else value
        for run in sorted(group.runs, key=lambda run: run.seed)
        for replica, value in enumerate(read(run))
    ]


def _task(run: Run) -> str:
    """Its name, with the arguments that its config gives, such as `copy(subsets=True)`."""
    keys = ("data.source", "generator", "language", "task")
    name = next(key for key in keys if run.columns.get(key))
    own = {k: v for k, v in run.columns.items() if k == name or k.startswith(f"{name}.")}
    return label({k: v for k, v in own.items() if k not in run.defaults}, with_keys=False)


def _variants(groups: Sequence[Group]) -> list[str]:
    """Each group's name: its scaling, its normaliser, and any other positions or model.

    Tasks give a variant different arguments, and yet it has one row. So other settings are named
    only where two groups of one task would share a name.
    """

    def short_name(run: Run) -> str:
        given = {key: run.columns[key] for key in _NAMES if key in run.columns}
        own = [key for key in given if given[key] not in _BASELINE.get(key, ())]
        return ", ".join(f"{_NAMES[key]}{given[key]}" for key in own)

    runs = [group.runs[0] for group in groups]
    short, names = list(map(short_name, runs)), []
    for run, name in zip(runs, short, strict=True):
        alike = [group for group, other in zip(groups, short, strict=True) if other == name]
        keys = [k for k in telling_keys(alike) if k != "learning_rate" and k in run.columns]
        further = label({key: run.columns[key] for key in keys}, with_keys=True)
        names.append(", ".join(filter(None, [name, further])))
    return names


def _length(length: int | None) -> str:
    return "not learnt" if length is None else f"{length:,}"
