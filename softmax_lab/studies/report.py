"""A comparison of runs: one row a group of seeds, with what is missing or cannot be compared."""

import os
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from softmax_lab.errors import require, unknown
from softmax_lab.studies import figures, report_tables, tables
from softmax_lab.studies.baseline import Comparison, compare
from softmax_lab.studies.estimates import SOLVED, is_accuracy
from softmax_lab.studies.groups import Group, Run, find_runs, group_runs
from softmax_lab.studies.labels import PROBLEM_KEYS, shared_settings
from softmax_lab.training.run_folder import RunFolder, replace_file

_SCORES = (
    "Each number is the mean over n seeds, with its 95% interval (Student's t, clipped to the "
    "metric's range). Seeds that diverged or are unfinished are left out."
)
_ACCURACIES = f" For an accuracy, worst is the lowest seed's, and solved counts those at {SOLVED}."
_DIFFERENCES = (
    "Differences from the baseline {}, paired by seed: the mean, with its 95% interval. "
    "The intervals are not corrected for the number of comparisons."
)
_LATEX_HEADER = (
    "% Written by softmax-lab report, and replaced by the next report.\n"
    "% It needs \\usepackage{booktabs,graphicx}."
)
_MARKS = {
    "report.md": rb"`report\.csv` has every metric",
    "report.csv": rb"\A(.*,)?n,diverged,unfinished\b",
}
"""What every report's files have held since the first release."""
_CONFLICTS = {
    "data_checksum": "used different data, so their scores are not comparable",
    "vocab_size": "have different vocabularies, so their perplexities are not comparable",
    "device": "ran on different kinds of device, so their speeds are not comparable",
}

Captioned = Sequence[tuple[tables.Table, str]]


def write_report(
    folder: str | os.PathLike[str],
    *,
    metrics: Sequence[str] = (),
    baseline: Sequence[str] = (),
    format: str = "png",
) -> str:
    """Writes `report.md`, `report.tex`, `report.csv` and the figures.

    Args:
        folder: A sweep's folder, or any folder of runs.
        metrics: The columns of the tables: names, patterns such as `test/*`, or points of curves
            such as `test/accuracy@100`. By default, the held-out scores and the speed, of which
            the LaTeX has the test scores.
        baseline: Settings as `KEY=VALUE`. The runs that have them all are subtracted from the rest.
        format: That of the figures, `png` or `pdf`.

    Returns:
        A summary for a terminal.
    """
    if format not in figures.FORMATS:
        raise unknown("format", format, figures.FORMATS)
    root = RunFolder.at(folder).path
    runs, unread = find_runs(root)
    groups, repeats = group_runs(runs)
    # Rows are compared within a problem, so those of one problem stand together.
    groups.sort(key=lambda group: [str(group.settings.get(key, "")) for key in PROBLEM_KEYS])
    chosen = report_tables.chosen_metrics(groups, metrics)
    comparison = compare(groups, baseline) if baseline else None
    _require_own_files(root)

    notes = [*_left_out(runs, repeats, unread), *_warnings(runs)]
    notes += comparison.notes if comparison else []
    shown = _captioned(groups, report_tables.row_names(groups, narrow=False), chosen, comparison)
    shared = f"All runs have {', '.join(shared_settings([r for g in groups for r in g.runs]))}."
    pictures = figures.draw_all(groups, root, format=format)

    files = {"report.csv": tables.as_csv(report_tables.everything(groups, chosen, comparison))}
    latex = root / "report.tex"
    if latex.exists() and _LATEX_HEADER.splitlines()[0].encode() not in latex.read_bytes():
        notes.append("Warning: no LaTeX was written, since report.tex is not from a report.")
    else:
        names, implied = report_tables.without_implied(report_tables.row_names(groups, narrow=True))
        printed = chosen if metrics else [m for m in chosen if m.startswith("test/")] or chosen
        floats = _captioned(groups, names, printed, comparison)
        files["report.tex"] = _as_latex(floats, len(names), [*notes, shared, *implied])
    files = {"report.md": _as_page(root.name, shown, shared, notes, pictures)} | files
    for name, text in files.items():
        replace_file(root / name, text)

    parts = [part for table, caption in shown for part in (tables.as_text(table), _fill(caption))]
    parts += [_fill(shared), "\n".join(map(tables.one_line, notes))]
    wrote = f"Wrote {', '.join([*files, *pictures])} in {folder}"
    return "\n\n".join(filter(None, [*parts, wrote]))


def _captioned(
    groups: Sequence[Group],
    names: Sequence[report_tables.Column],
    metrics: Sequence[str],
    comparison: Comparison | None,
) -> Captioned:
    """The table of scores, and any table of differences, each with its caption."""
    caption = _SCORES + _ACCURACIES * any(map(is_accuracy, metrics))
    found = [(report_tables.scores(groups, names, metrics), caption)]
    if comparison:
        table = report_tables.differences(names, metrics, comparison)
        found.append((table, _DIFFERENCES.format(comparison.name)))
    return found


def _fill(text: str) -> str:
    return textwrap.fill(tables.one_line(text), 100, break_long_words=False, break_on_hyphens=False)


def _as_page(
    title: str, shown: Captioned, shared: str, notes: Sequence[str], pictures: Sequence[str]
) -> str:
    escape = tables.escape_markdown
    page = [f"# {escape(title)}"]
    for table, caption in shown:
        page += [tables.as_markdown(table), escape(caption)]
    page += [escape(shared), "`report.csv` has every metric."]
    page.append("\n".join(f"- {escape(note)}" for note in notes))
    for name in pictures:
        stem, _, suffix = name.rpartition(".")
        page.append(f"{'!' * (suffix == 'png')}[{stem.replace('_', ' ')}]({name})")
    return "\n\n".join(filter(None, page)) + "\n"


def _as_latex(shown: Captioned, text_columns: int, remarks: Sequence[str]) -> str:
    floats = [tables.as_latex(table, caption, text_columns) for table, caption in shown]
    comments = "\n".join(f"% {tables.escape_latex(remark)}" for remark in remarks)
    return "\n\n".join([_LATEX_HEADER, *floats, comments]) + "\n"


def _require_own_files(root: Path) -> None:
    """Refuses a folder in which a report would replace a file that no report wrote."""
    for name, mark in _MARKS.items():
        require(
            not (root / name).exists() or re.search(mark, (root / name).read_bytes()),
            f"A report would overwrite {root / name}, which no report wrote. Move or rename it.",
        )


def _left_out(
    runs: Sequence[Run], repeats: Sequence[Run], unread: Mapping[str, str]
) -> Iterator[str]:
    for run in runs:
        status, step = run.summary["status"], run.summary["step"]
        if status == "diverged":
            yield f"Diverged: {run.name}, at step {step}."
        elif status == "interrupted":
            yield f"Unfinished: {run.name}, saved at step {step} of {run.columns['steps']}."
        elif replicas := run.summary.get("diverged_replicas"):
            yield f"Diverged: replicas {', '.join(map(str, replicas))} of {run.name}."
    for name, reason in unread.items():
        yield f"Unfinished or unreadable: {name}. {reason}"
    for run in repeats:
        yield f"Left out: {run.name} repeats the settings and the seed of another run."


def _warnings(runs: Sequence[Run]) -> Iterator[str]:
    with_words = [run for run in runs if any("perplexity" in m for m in run.summary["metrics"])]
    for fact, consequence in _CONFLICTS.items():
        concerned = with_words if fact == "vocab_size" else runs
        examples = {run.summary.get(fact): run.name for run in concerned}
        if len(examples) > 1:
            first, second, *_ = examples.values()
            yield f"Warning: some runs, such as {first} and {second}, {consequence}."
    yield from (f"Warning: {run.edit}" for run in runs if run.edit)
    for name in dict.fromkeys(name for run in runs for name in run.hashes if name.startswith("--")):
        if len({run.hashes[name] for run in runs if name in run.hashes}) > 1:
            yield f"Warning: some runs used other versions of {name}, and are not pooled."
    bounded = [run.name for run in runs if run.summary.get("perplexity_is_upper_bound")]
    if bounded:
        yield f"Warning: the perplexities of some runs, such as {bounded[0]}, are upper bounds."
