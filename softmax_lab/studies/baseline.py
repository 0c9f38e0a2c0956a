"""Paired differences: each seed of a group, less the same seed of its baseline."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from softmax_lab import variants
from softmax_lab.errors import InputError, require, unknown
from softmax_lab.studies.estimates import Estimate, estimate, range_of
from softmax_lab.studies.groups import Group
from softmax_lab.studies.labels import label
from softmax_lab.tasks.config import columns

Differences = dict[str, Estimate]


class Comparison(NamedTuple):
    """For each group its differences, or None if it is a baseline; and what a reader must know."""

    name: str
    differences: list[Differences | None]
    notes: list[str]


def compare(groups: Sequence[Group], baseline: Sequence[str]) -> Comparison:
    """Sets each group against the most similar of those that meet every `KEY=VALUE`."""
    name = ", ".join(baseline)
    wanted = {key: value for text in baseline for key, value in _read(text, groups).items()}
    baselines = [group for group in groups if _has(group, wanted)]
    require(baselines, f"No run has all of {name}.")
    require(
        len(baselines) < len(groups),
        f"Every run has {name}. As --baseline, name a setting in which the runs differ.",
    )
    named = [text.partition("=")[0].strip() for text in baseline]
    found = Comparison(name, [], [])
    for group in groups:
        if _has(group, wanted):
            found.differences.append(None)
            continue
        gaps = [_other_differences(group, other, named) for other in baselines]
        fewest = min(gaps, key=len)
        nearest = [b for b, keys in zip(baselines, gaps, strict=True) if len(keys) == len(fewest)]
        if len(nearest) > 1:
            keys = _other_differences(nearest[0], nearest[1], named=())
            raise InputError(
                f"More than one setting could be the baseline of {_name(group)}. Choose by adding "
                f"a flag such as --baseline={keys[0]}={nearest[0].settings.get(keys[0])}"
            )
        found.differences.append(_differences(group, nearest[0]))
        if fewest:
            found.notes.append(
                f"Warning: {_name(group)} also differs from its baseline in {', '.join(fewest)}."
            )
        if not any(value.n for value in found.differences[-1].values()):  # type: ignore[union-attr]
            found.notes.append(f"Unpaired: {_name(group)} and its baseline share no finished seed.")
    return found


def _read(text: str, groups: Sequence[Group]) -> dict[str, Any]:
    """The columns that `KEY=VALUE` fixes. A call string fixes its name and its given arguments."""
    key, equals, given = (part.strip() for part in text.partition("="))
    require(key and equals, f"Write --baseline=KEY=VALUE, as in head=full; it is {text!r}.")
    settings = [group.runs[0].columns for group in groups]
    values = dict.fromkeys(str(own[key]) for own in settings if key in own)
    if not values:
        raise unknown("setting", key, dict.fromkeys(k for own in settings for k in own))
    readings: list[dict[str, Any]] = [{key: given}]
    with contextlib.suppress(InputError):  # A path is neither a literal nor a call string.
        readings.append({key: variants.parse_value(given)})
        readings.append(columns({"seed": 0}, {key: given}))
    for wanted in readings:
        if any(_has(group, wanted) for group in groups):
            return wanted
    raise InputError(f"No run has {key}={given}. The runs have {', '.join(list(values)[:20])}.")


def _has(group: Group, wanted: Mapping[str, Any]) -> bool:
    return all(group.runs[0].columns.get(key, ...) == value for key, value in wanted.items())


def _name(group: Group) -> str:
    return label(group.settings, with_keys=True)


def _other_differences(one: Group, other: Group, named: Sequence[str]) -> list[str]:
    """The settings that differ, but for the named ones and the arguments of a differing variant."""
    keys = [
        key
        for key in {**one.settings, **other.settings}
        if one.settings.get(key, ...) != other.settings.get(key, ...)
    ]
    owners = tuple(f"{key}." for key in (*named, *keys))
    return [key for key in keys if key not in named and not key.startswith(owners)]


def _differences(group: Group, baseline: Group) -> Differences:
    theirs, found = baseline.samples(), {}
    for metric, ours in group.samples().items():
        if metric in theirs:
            pairs = [ours[seed] - theirs[metric][seed] for seed in ours if seed in theirs[metric]]
            low, high = range_of(metric)
            found[metric] = estimate(pairs, (low - high, high - low))
    return found
