"""What a run shows while it works. It all goes to standard error, as plain text."""

import sys
import unicodedata
from collections.abc import Mapping
from typing import Any

from rich import progress
from rich.console import Console


def plain(text: str) -> str:
    """The text with control characters spelt out, so that it cannot drive a terminal."""
    return "".join(
        ascii(char)[1:-1] if unicodedata.category(char) in ("Cc", "Cs") and char != "\n" else char
        for char in text
    )


def say(message: str) -> None:
    """Shows a message, above the progress bar if there is one."""
    print(plain(message), file=sys.stderr, flush=True)


def note_upper_bound(summary: Mapping[str, Any]) -> None:
    """Says so if a run's perplexities are only bounds."""
    if summary.get("perplexity_is_upper_bound"):
        say("Each perplexity is an upper bound: this head leaves some probability to non-words.")


def describe_splits(splits: Mapping[str, Any]) -> str:
    """A summary's `splits`: each one's tokens and files, and what was left out."""
    lines, left_out = [], splits["left_out"]
    for name in ("train", "valid", "test"):
        files, tokens = splits[name]["files"], splits[name]["tokens"]
        origin = f" in {files:,} file{'s' * (files > 1)}" if files else ""
        origin = origin or ", held out from the training files" * bool(splits["train"]["files"])
        if "examples" in (own := splits[name]):
            cut = f" {own['cut']:,} of them are cut to fit the context." * bool(own["cut"])
            lines.append(
                f"{name}: {tokens:,} answer tokens of {own['examples']:,} examples{origin}.{cut}"
            )
        else:
            lines.append(f"{name}: {tokens:,} tokens{origin}.")
    if count := left_out["files"]:
        listed = ", ".join(left_out["first"][:3]) + ", ..." * (count > 3)
        lines.append(f"Left out: {count:,} file{'s' * (count > 1)} ({listed}).")
    if left_out.get("pairs"):
        lines.append(
            f"Left out: {left_out['pairs']:,} training pairs that are too long, blank on one "
            "side or possibly misaligned."
        )
    return "\n".join(lines)


def format_number(value: float | None) -> str:
    """A metric to five digits, or to the unit if it is larger."""
    if value is None:
        return "nan"
    return f"{value:.0f}" if 1e5 <= abs(value) < 1e15 else f"{value:.5g}"


def is_result(metric: str) -> bool:
    """Whether a metric measures a split of the data, as against the model's insides."""
    return metric.startswith(("train/", "valid/", "test/", "text/"))


def format_metrics(metrics: Mapping[str, float | None]) -> str:
    """One line for each result, with the values aligned."""
    metrics = {name: value for name, value in metrics.items() if is_result(name)}
    width = max(map(len, metrics), default=0)
    return "\n".join(f"{name:{width}}  {format_number(value)}" for name, value in metrics.items())


def progress_bar(*, visible: bool) -> progress.Progress:
    """A bar whose task has the field `status`."""
    return progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        progress.TextColumn("{task.fields[status]}", markup=False),
        console=Console(stderr=True),
        refresh_per_second=2,
        redirect_stdout=False,
        disable=not visible,
    )
