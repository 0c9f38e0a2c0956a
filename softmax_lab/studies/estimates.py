"""Means over seeds, with intervals that stay within the range of their metric."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from softmax_lab.terminal import format_number

SOLVED = 0.99
"""A seed has solved its task if its accuracy is at least this."""
ROUNDING = 1e-6
"""In float32, 99 right answers of 100 can give an accuracy just below 0.99."""

Range = tuple[float, float]
UNBOUNDED: Range = (-math.inf, math.inf)
_RANGES: dict[str, Range] = {
    "accuracy|ndcg|hit_rate|share|max_weight|cls_to_first": (0, 1),
    "bleu": (0, 100),
    "perplexity": (1, math.inf),
    "bits|entropy|loss|norm|range|second|seconds|variance": (0, math.inf),
}
"""By the words in a metric's name."""


class Estimate(NamedTuple):
    """A mean over `n` seeds, and its 95% interval, which is NaN for one seed.

    Attributes:
        margin: Half the width of Student's t interval.
        low, high: The ends of that interval, clipped to the metric's range. The true mean lies in
            that range, so the cut costs no coverage.
        worst, best: The lowest and the highest sample.
        solved: The number of samples at `SOLVED` or above.
    """

    n: int
    mean: float
    margin: float
    low: float
    high: float
    worst: float
    best: float
    solved: int

    @property
    def band(self) -> Range:
        """What a figure shades: the interval, but no further than the samples reach."""
        return max(self.low, self.worst), min(self.high, self.best)

    @property
    def is_cut(self) -> bool:
        """Whether mean ± margin would leave the range of the metric."""
        return self.low > self.mean - self.margin or self.high < self.mean + self.margin


def estimate(samples: Iterable[float | None], limits: Range = UNBOUNDED) -> Estimate:
    """The mean and its interval. A None, which stands for NaN, spoils both.

    Limits that a sample breaks are not this metric's, as with a user's accuracy in per cent.
    """
    values = np.array(list(samples), float)
    n = len(values)
    mean, worst, best = (float(of(values)) if n else math.nan for of in (np.mean, np.min, np.max))
    margin = math.nan
    if n > 1 and math.isfinite(mean):
        # Without the shift, the rounding of their mean would give equal samples a spread.
        margin = float(stdtrit(n - 1, 0.975) * (values - worst).std(ddof=1) / math.sqrt(n))
    is_within = np.all((values >= limits[0]) & (values <= limits[1]))
    low, high = np.clip([mean - margin, mean + margin], *(limits if is_within else UNBOUNDED))
    solved = int(np.sum(values >= SOLVED - ROUNDING))
    return Estimate(n, mean, margin, float(low), float(high), worst, best, solved)


def range_of(metric: str) -> Range:
    """The values that a metric, or a curve of it, can take."""
    return next((ends for words, ends in _RANGES.items() if _has_word(metric, words)), UNBOUNDED)


def is_accuracy(metric: str) -> bool:
    """Whether the metric has a worst seed and a number solved."""
    return _has_word(metric, "accuracy")


def show(value: Estimate, *, ends: bool = False, sign: str = "", digits: int | None = None) -> str:
    """As `mean ± margin` or, with `ends`, `mean (low to high)`. The margin sets the decimals."""
    if not value.margin > 0:
        if digits is not None and math.isfinite(value.mean):
            return f"{value.mean:{sign}.{digits}f}"
        return sign * (value.mean > 0) + format_number(value.mean)
    if digits is None:
        finest = min(value.margin, abs(value.mean) / 10 or value.margin)
        digits = max(0, 1 - math.floor(math.log10(finest)))
    spec = ".3g" if digits > 6 or abs(value.mean) > 1e15 else f".{digits}f"
    spread = f"({value.low:{spec}} to {value.high:{spec}})" if ends else f"± {value.margin:{spec}}"
    return f"{value.mean:{sign}{spec}} {spread}"


def _has_word(metric: str, words: str) -> bool:
    name = metric.rpartition("/")[2].partition("_by_")[0]
    return bool(re.search(rf"(^|_)({words})($|[_@])", name))
