"""Which head should I use? Times how each trains and predicts, on a user's own words and device."""

import functools
import inspect
import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

from softmax_lab import heads, variants
from softmax_lab.errors import InputError, local_path, require
from softmax_lab.heads.registry import HEADS
from softmax_lab.heads.vocabulary import cutoffs
from softmax_lab.heads.vocabulary.counts import check_counts
from softmax_lab.optim.registry import OPTIMIZERS
from softmax_lab.studies import cost_fit, figures, head_timing
from softmax_lab.tasks.settings import Settings
from softmax_lab.training.memory import DeviceMemory, explaining_memory, size_in_bytes

BEST_WORDS = 10
"""The k of the `top_k` that is timed."""


class Row(NamedTuple):
    """One head's training step."""

    head: str
    seconds: float
    peak_bytes: int
    parameters: int


class Prediction(NamedTuple):
    """One head's seconds to predict for one query."""

    top_k: float
    sample: float


def bench(
    settings: Settings,
    *,
    specs: Sequence[str] = (),
    counts_file: str | None = None,
    plot: Path,
    show: Callable[[str], None],
) -> list[Row]:
    """Shows two tables line by line and cutoffs for this device, and saves a plot.

    The config gives the vocabulary, the tokens a step, the width, the type and the optimiser.
    """
    ask = getattr(settings, "head_workload", None)
    if ask is None:
        raise InputError(
            f"The task {settings.task} has no head to time. bench needs a language model's config, "
            "such as lm_quickstart, or a translation's."
        )
    require(plot.suffix == ".png", f"--plot must name a .png file, not {plot}.")
    require(plot.parent.is_dir(), f"--plot: there is no folder {plot.parent}.")
    optimizer = OPTIMIZERS.bind(settings.optimizer)(settings.learning_rate)
    own_head, tokens, dim, read_vocabulary = ask()
    room, dtype = DeviceMemory.here(), jnp.dtype(settings.dtype)
    with explaining_memory(settings):
        room.require(2 * tokens * dim * dtype.itemsize, 1, "the head's input with its gradient")
    if counts_file:
        counts, words = read_counts(counts_file), None
    else:
        vocabulary = read_vocabulary()
        counts, words = check_counts(vocabulary.counts), vocabulary.words
    specs = specs or [*(n for n in heads.names() if words or not _spells(n)), own_head]
    make = functools.partial(heads.make, counts=counts, dim=dim, words=words)
    chosen = {spec: make(spec) for spec in dict.fromkeys(["full", *specs])}
    with explaining_memory(settings):
        for spec, head in chosen.items():
            state = head_timing.state_shapes(head, optimizer)
            room.require(size_in_bytes(state), 1, f"the state of head={spec}")
        hidden, targets = head_timing.random_batch(counts, tokens, dim)

    width, rows = max(map(len, chosen)), []
    title = (
        f"V = {len(counts):,}, d = {dim}, {tokens:,} tokens, {dtype}, {settings.optimizer}, "
        f"on {jax.devices()[0].device_kind}"
    )
    show(f"One step of the head alone (loss, gradients, update): {title}\n")
    show(f"{'head':{width}} {'step ms':>10} {'peak MB':>9} {'parameters':>14} {'speed-up':>9}")
    for spec, head in chosen.items():
        with explaining_memory(settings):
            work = head_timing.step(head, hidden.astype(dtype), targets, optimizer)
            row = Row(spec, head_timing.seconds(work.run), work.peak_bytes, work.parameters)
        del work  # Frees this head's tables before the next one's are made.
        rows.append(row)
        show(
            f"{spec:{width}} {1e3 * row.seconds:10.2f} {row.peak_bytes / 1e6:9.1f} "
            f"{row.parameters:14,} {rows[0].seconds / row.seconds:8.1f}×"
        )
    with explaining_memory(settings):
        predictions = _time_predictions(chosen, hidden[:1].astype(dtype), show)
    draw(rows, predictions, title).savefig(plot, dpi=110, metadata=figures.SIGNATURE)

    model = cost_fit.measure(len(counts), tokens, dim, dtype)
    best = variants.Call(
        "adaptive", {"cutoffs": cutoffs.cheapest(counts, dim, tokens=tokens, model=model)}
    )
    show(f"\nThe adaptive softmax's cutoffs for this device: --config.head='{best}'")
    show(f"The plot is in {plot}. Speed is half of the choice: compare perplexities with a sweep.")
    return rows


def _time_predictions(
    chosen: Mapping[str, heads.Head], query: np.ndarray, show: Callable[[str], None]
) -> dict[str, Prediction]:
    width, k = max(map(len, chosen)), min(BEST_WORDS, chosen["full"].vocab_size)
    show(
        f"\nPredicting for one query, with the initial weights: the best {k} words, and a sample\n"
    )
    show(f"{'head':{width}} {'top_k ms':>10} {'speed-up':>9} {'sample ms':>10} {'speed-up':>9}")
    times: dict[str, Prediction] = {}
    for spec, head in chosen.items():
        calls = head_timing.predictions(head, query, k)
        times[spec] = Prediction(*(head_timing.seconds(call, budget=0.3) for call in calls))
        del calls  # Frees this head's tables before the next one's are made.
        pairs = zip(times[spec], times["full"], strict=True)
        cells = (f"{1e3 * own:10.2f} {full / own:8.1f}×" for own, full in pairs)
        show(" ".join([f"{spec:{width}}", *cells]))
    return times


def default_plot() -> Path:
    """`bench.png` or, where that is someone else's file, `bench-2.png` and so on."""
    names = itertools.chain(["bench.png"], (f"bench-{n}.png" for n in itertools.count(2)))
    return next(filter(figures.is_free_for_a_figure, map(Path, names)))


def read_counts(path: str) -> np.ndarray:
    """A text file with one count on each line."""
    try:
        with warnings.catch_warnings(action="ignore"):  # An empty file is refused below.
            lines = local_path(path, "file").read_text("utf-8-sig").splitlines()
            return check_counts(np.loadtxt(lines, ndmin=1))
    except (OSError, ValueError) as error:
        raise InputError(
            f"--counts needs UTF-8 text with one number a line. {path}: {error}"
        ) from None


def draw(rows: Sequence[Row], predictions: Mapping[str, Prediction], title: str) -> Figure:
    """Bars of time and memory, with the head that trains fastest on top."""
    full, rows = rows[0], sorted(rows, key=lambda row: -row.seconds)
    figure = Figure(figsize=(13, 1.4 + 0.28 * len(rows)), layout="constrained")
    figure.suptitle(title, fontsize=10, parse_math=False)
    time, memory, predicting = figure.subplots(1, 3, sharey=True)
    bars = time.barh(range(len(rows)), [1e3 * row.seconds for row in rows], log=True)
    time.bar_label(bars, [f"{full.seconds / row.seconds:.1f}×" for row in rows], padding=3)
    time.set_yticks(range(len(rows)), [row.head for row in rows], parse_math=False)
    time.set_xlabel("milliseconds a step, and speed-up over full")
    time.margins(x=0.15)
    memory.barh(range(len(rows)), [row.peak_bytes / 1e6 for row in rows], color="tab:gray")
    memory.set_xlabel("peak MB, with parameters and optimiser state")
    for shift, name in [(0.2, "top_k"), (-0.2, "sample")]:
        lengths = [1e3 * getattr(predictions[row.head], name) for row in rows]
        color = "tab:orange" if name == "top_k" else "tab:green"
        predicting.barh(
            np.arange(len(rows)) + shift, lengths, 0.4, label=name, color=color, log=True
        )
    predicting.set_xlabel("milliseconds to predict for one query")
    predicting.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return figure


def _spells(name: str) -> bool:
    return "words" in inspect.signature(HEADS.function(name)).parameters
