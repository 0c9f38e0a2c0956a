"""Which figures a report has, and their files. `plots` draws them."""

import contextlib
import re
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

import matplotlib as mpl
from PIL import Image

from softmax_lab.errors import require
from softmax_lab.studies import plots
from softmax_lab.studies.groups import Group, Run
from softmax_lab.studies.labels import panels_and_labels
from softmax_lab.studies.plots import Plot
from softmax_lab.tasks.formal.length_generalization import CHANCE

SPEED = "train/tokens_per_second"
SIGNATURE = {"Software": "softmax_lab"}
FORMATS = {"png": SIGNATURE, "pdf": {"Creator": "softmax_lab", "CreationDate": None}}
"""Each format's metadata, by which a later report knows the file for its own."""
_STYLE = {
    "text.parse_math": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "font.size": 9,
    "axes.titlesize": 9,
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3 fonts.
}


def draw_all(groups: Sequence[Group], folder: Path, *, format: str = "png") -> list[str]:
    """Saves each figure for which the runs have data, and returns the files' names."""
    if not (groups := [group for group in groups if group.finished]):
        return []
    wanted = _over_training(groups) | _against_speed(groups) | _final_curves(groups)
    files = {f"{name}.{format}": rows for name, rows in wanted.items() if rows}
    page = folder / "report.md"
    for name in files:
        is_linked = page.exists() and f"]({name})".encode() in page.read_bytes()
        require(
            is_linked or is_free_for_a_figure(folder / name),
            f"A report would overwrite {folder / name}, which no report drew. Move or rename it.",
        )
    names = panels_and_labels(groups)
    for name, rows in files.items():
        save(rows, names, folder / name)
    return list(files)


def save(rows: Sequence[Plot], names: Sequence[tuple[str, str]], file: Path) -> None:
    """Draws `plots.figure` into a file, in the format of its suffix and with our signature."""
    with mpl.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        plots.figure(rows, names).savefig(file, dpi=130, metadata=FORMATS[file.suffix[1:]])


def is_free_for_a_figure(file: Path) -> bool:
    """Whether there is no such file, or only a picture that bears our signature."""
    if file.suffix == ".pdf" and file.is_file():
        return b"/Creator (softmax_lab)" in file.read_bytes()
    with contextlib.suppress(OSError), Image.open(file) as image:
        return SIGNATURE.items() <= image.info.items()
    return not file.exists()


def with_guides(plot: Plot, runs: Sequence[Run]) -> Plot:
    """Marks the training length and the chance level, where they apply. Each line has a run."""
    lengths = {i: run.columns.get("train_length") for i, run in enumerate(runs)}
    chances = {i: run.summary.get(CHANCE) for i, run in enumerate(runs)}
    is_drawn = [plot.x_label == "length" and not run.columns.get("data.source") for run in runs]
    return plot._replace(
        train_lengths={i: x for i, x in lengths.items() if x and is_drawn[i]},
        chances={
            i: y for i, y in chances.items() if y is not None and plot.metric == "test/accuracy"
        },
    )


def _over_training(groups: Sequence[Group]) -> dict[str, list[Plot]]:
    histories = [group.histories() for group in groups]
    logged = [m for found in histories for m, points in found.items() if len(points) > 1]
    metrics = [m for m in ("train/loss", _quality(logged, ("valid/", "test/"))) if m in logged]

    def plot(metric: str, x_label: str, x: int) -> Plot:
        lines = [{point[x]: point[2] for point in found.get(metric, [])} for found in histories]
        return Plot(x_label, metric, lines)

    return {
        "curves_by_step": [plot(metric, "step", 0) for metric in metrics],
        "curves_by_seconds": [plot(metric, "seconds of training", 1) for metric in metrics],
    }


def _against_speed(groups: Sequence[Group]) -> dict[str, list[Plot]]:
    finals = [group.finals() for group in groups]
    quality = _quality([metric for found in finals for metric in found], ("test/", "valid/"))
    if not quality:
        return {}
    points = [{f[SPEED].mean: f[quality]} if {SPEED, quality} <= set(f) else {} for f in finals]
    speeds = [found.get(SPEED) for found in finals]
    return {
        "quality_by_speed": [Plot("training tokens per second", quality, points, speeds=speeds)]
    }


def _final_curves(groups: Sequence[Group]) -> dict[str, list[Plot]]:
    """A figure for each curve. The layers of one measure of attention share theirs."""
    figures: dict[str, list[Plot]] = {}
    tags = (tag for group in groups for run in group.finished for tag in run.summary["curves"])
    for tag in dict.fromkeys(tags):
        name = re.sub(r"^test/|^attention/layer_\d+/", "", tag)
        metric, _, x_label = tag.partition("_by_")
        x_label = "frequency rank (end of band)" if x_label == "rank" else x_label
        lines = [dict(sorted(group.curve(tag).items())) for group in groups]
        if any(lines):
            plot = Plot(x_label, metric, lines, log_x=all(x > 0 for line in lines for x in line))
            plot = with_guides(plot, [group.runs[0] for group in groups])
            figures.setdefault(re.sub(r"[^a-z0-9]+", "_", name.lower()), []).append(plot)
    return figures


def _quality(metrics: Iterable[str], splits: tuple[str, ...]) -> str:
    """The metric that best stands for quality, from the first of these splits that has one."""
    metrics = list(metrics)
    usual = [
        split + name
        for split in splits
        for name in ("perplexity", "accuracy", "bleu", "ndcg_at_10")
    ]
    others = [metric for split in splits for metric in metrics if metric.startswith(split)]
    return next((metric for metric in usual + others if metric in metrics), "")
