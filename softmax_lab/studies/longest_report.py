"""The table and the figure of `softmax-lab report --longest`, and their files."""

import os
import textwrap
from collections.abc import Sequence

from softmax_lab.errors import require
from softmax_lab.studies import figures, longest, plots, tables
from softmax_lab.studies.estimates import SOLVED, estimate
from softmax_lab.studies.groups import find_runs
from softmax_lab.training.run_folder import RunFolder, replace_file

CAPTION = (
    "The longest tested length up to which more than half of the seeds reach an accuracy of "
    f"{longest.HOLDS}. A task is not learnt unless more than half reach {SOLVED} at the shortest "
    "length. A transformer whose positions are not named has ALiBi."
)
_TUNED = (
    f" The first {longest.VALIDATION_SEEDS} seeds chose the learning rate by their validation loss "
    "wherever several were tried, and are left out."
)
_CSV_HEADER = ["task", "variant", "learning_rate", "length", "shown_seed", "accuracy"]
_MARKS = {"longest.md": CAPTION[:40], "longest.tex": CAPTION[:40], "longest.csv": "shown_seed"}
"""What tells the files of an earlier report from a user's own."""


def write_longest(folder: str | os.PathLike[str], *, format: str = "png") -> str:
    """Writes `longest.md`, `longest.tex`, `longest.csv` and the figure, and returns a summary."""
    root, picture = RunFolder.at(folder).path, f"longest.{format}"
    runs, unread = find_runs(root)
    cells = longest.cells(runs)
    for name in [*_MARKS, picture]:
        file = root / name
        require(
            figures.is_free_for_a_figure(file)
            or (name in _MARKS and _MARKS[name].encode() in file.read_bytes()),
            f"A report would overwrite {file}, which no report wrote. Move or rename it.",
        )
    table = longest.table(cells)
    caption = CAPTION + _TUNED * any(cell.is_tuned for cell in cells)
    left_out = len(unread) + sum(run.summary["status"] != "finished" for run in runs)
    note = f"Runs left out as diverged or unfinished: {left_out}." if left_out else ""
    link = f"{'!' * (format == 'png')}[Accuracy against length]({picture})"
    seeds = [
        [cell.task, cell.variant, cell.run.columns["learning_rate"], length, seed, accuracy]
        for cell in cells
        for length, accuracies in cell.accuracies.items()
        for seed, accuracy in enumerate(accuracies)
    ]
    files = {
        "longest.md": _paragraphs(tables.as_markdown(table), caption, note, link) + "\n",
        "longest.tex": tables.as_latex(table, caption, text_columns=1) + "\n",
        "longest.csv": tables.as_csv([_CSV_HEADER, *seeds]),
    }
    for name, text in files.items():
        replace_file(root / name, text)
    names = [(cell.task, cell.variant) for cell in cells]
    figures.save([_plot(cells)], names, root / picture)
    wrote = f"Wrote {', '.join([*files, picture])} in {folder}"
    return _paragraphs(tables.as_text(table), textwrap.fill(caption, 100), note, wrote)


def _plot(cells: Sequence[longest.Cell]) -> plots.Plot:
    lines = [
        {length: estimate(seeds, (0, 1)) for length, seeds in cell.accuracies.items()}
        for cell in cells
    ]
    plot = plots.Plot("length", "test/accuracy", lines, log_x=True)
    return figures.with_guides(plot, [cell.run for cell in cells])


def _paragraphs(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))
