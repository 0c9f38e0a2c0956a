"""Notices when the two sides of a parallel text are out of step.

Equal numbers of lines do not prove that they are in step: a stray blank line on each side shifts
every pair between the two. But a blank line may also stand for a missing translation. Lengths tell
the cases apart, since a sentence is about as long as its translation (Gale and Church, 1993).
"""

from pathlib import Path

import numpy as np

from softmax_lab.errors import InputError

_SURE = 4  # Standard deviations. A shift in ordinary text reaches this within about 50 lines.
_SHIFTS = (1, -1, 2, -2)


def doubtful_lines(files: tuple[Path, Path], lengths: np.ndarray) -> range:
    """Refuses sides that are shifted, and gives the lines that may be.

    `lengths` is `[2, lines]`, in characters and 0 if blank.
    """
    doubtful = range(0)
    filled = lengths > 0
    source, target = np.log(np.maximum(lengths, 1))
    target += source[filled[0]].mean() - target[filled[1]].mean()  # A language may be wordier.
    one_sided = np.flatnonzero(filled[0] != filled[1])
    paired = np.flatnonzero(filled.all(0))

    if len(one_sided) and filled[0].sum() == filled[1].sum():
        without_blanks = target[filled[1]][np.cumsum(filled[0])[paired] - 1]
        evidence = _evidence(source[paired], target[paired], without_blanks)
        message = _stray_blanks(files, filled, one_sided)
        at_an_end = one_sided[0] == 0 or not filled[:, one_sided[-1] + 1 :].any()
        if evidence > (-_SURE if at_an_end else _SURE):
            raise InputError(message)
        if evidence > -_SURE:
            doubtful = range(one_sided[0], one_sided[-1] + 1)

    for stretch in np.split(paired, np.searchsorted(paired, one_sided)):
        for shift in _SHIFTS:
            others = np.roll(target[stretch], -shift)
            if _evidence(source[stretch], target[stretch], others) > _SURE:
                raise InputError(
                    f"{files[0]} and {files[1]} are out of step within lines {stretch[0] + 1:,} to "
                    f"{stretch[-1] + 1:,}: by their lengths, line n of the first goes with line "
                    f"n {shift:+} of the second. Look for a blank, extra or missing line."
                )
    return doubtful


def _evidence(source: np.ndarray, target: np.ndarray, other: np.ndarray) -> float:
    """By how many standard deviations `other` fits these log lengths better than `target`."""
    gains = np.abs(source - target) - np.abs(source - other)
    return float(gains.sum() / (np.linalg.norm(gains) + 1e-9))


def _stray_blanks(files: tuple[Path, Path], filled: np.ndarray, one_sided: np.ndarray) -> str:
    first, second = (one_sided[~side[one_sided]][0] + 1 for side in filled)
    return (
        f"Line {first:,} of {files[0]} and line {second:,} of {files[1]} are blank on one side "
        "only, which may shift every pair between them. Delete each stray blank line, or delete a "
        "line from both files where a translation is missing."
    )
