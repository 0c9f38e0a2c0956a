"""Bounded intervals, paired differences, chosen columns, LaTeX and readable figures."""

import argparse
import itertools
import re

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

from softmax_lab.cli import report as command
from softmax_lab.errors import InputError
from softmax_lab.studies import plots, tables
from softmax_lab.studies.estimates import estimate, range_of
from softmax_lab.studies.groups import find_runs, group_runs
from softmax_lab.studies.labels import panels_and_labels
from softmax_lab.studies.report import write_report
from tests.studies.test_report import no_figures, read_csv, write_run

__all__ = ["no_figures"]


def write_replicas(folder, accuracies, head="full", **config):
    """A run with one replica for each accuracy. None stands for one that diverged."""
    write_run(
        folder,
        head=head,
        config={"replicas": len(accuracies), **config},
        metrics={"test/accuracy": 0.0, "train/tokens_per_second": 9.0},
        replicas={"test/accuracy": accuracies},
        curves={"test/accuracy_by_length": {"10": [1.0] * len(accuracies), "99": accuracies}},
        diverged_replicas=[i for i, accuracy in enumerate(accuracies) if accuracy is None],
    )


def test_an_accuracy_s_interval_stays_within_0_and_1_beside_its_worst_seed(tmp_path, no_figures):
    accuracies = [1.0, 0.55, 0.99, 1.0]
    write_replicas(tmp_path / "run", accuracies)
    shown = write_report(tmp_path)
    low, high = stats.ttest_1samp(accuracies, 0).confidence_interval()
    assert high > 1.2 and re.search(rf"0.885 \({low:.3f} to 1.000\) +0.550 +3/4", shown)
    (row,) = read_csv(tmp_path)
    found = [row[f"test/accuracy_{part}"] for part in ("ci95_low", "ci95_high", "worst", "solved")]
    assert list(map(float, found)) == pytest.approx([low, 1, 0.55, 3])


@pytest.mark.parametrize(
    ("metric", "samples", "ends"),
    [
        ("test/perplexity_by_rank", [2, 90], (1, None)),
        ("valid/bits", [0, 3], (0, None)),
        ("test/bleu", [1, 99], (0, 100)),
        ("attention/layer_0/zero_share", [0, 1], (0, 1)),
        ("test/accuracy", [55, 99], (None, None)),
        ("accuracy/margin", [0, 1], (None, None)),
    ],
)
def test_an_interval_is_cut_only_to_a_range_that_its_metric_has(metric, samples, ends):
    found, whole = estimate(samples, range_of(metric)), stats.ttest_1samp(samples, 0)
    expected = [
        w if e is None else e for e, w in zip(ends, whole.confidence_interval(), strict=True)
    ]
    assert [found.low, found.high] == pytest.approx(expected)


def test_differences_are_paired_by_seed_and_replica_within_each_other_setting(tmp_path, no_figures):
    for name, (head, rate, seed, accuracies) in enumerate(
        [
            ("full", 0.1, 0, [0.1, 0.5, None]),
            ("full", 0.1, 1, [0.8, 0.3, 0.2]),
            ("tree(arity=2)", 0.1, 0, [None, 0.6, 0.9]),
            ("tree(arity=2)", 0.1, 1, [0.85, 0.5, 0.3]),
            ("tree(arity=2)", 0.1, 2, [0.0, 0.0, 0.0]),
            ("full", 0.2, 0, [0.9, 0.9, 0.9]),
            ("tree(arity=2)", 0.2, 5, [0.1, 0.2, 0.3]),
        ]
    ):
        write_replicas(tmp_path / str(name), accuracies, head, learning_rate=rate, seed=seed)
    shown = write_report(tmp_path, baseline=["head=full"])
    rows = {(row["head"], row["learning_rate"]): row for row in read_csv(tmp_path)}
    parts = ("", "_ci95_low", "_ci95_high", "_pairs")
    found = [float(rows["tree", "0.1"][f"test/accuracy_diff{part}"]) for part in parts]
    interval = stats.ttest_rel([0.6, 0.85, 0.5, 0.3], [0.5, 0.8, 0.3, 0.2]).confidence_interval()
    assert found == pytest.approx([0.1125, *interval, 4])
    assert (
        rows["tree", "0.2"]["test/accuracy_diff"] == rows["full", "0.1"]["test/accuracy_diff"] == ""
    )
    assert "Unpaired: head=tree(arity=2), learning_rate=0.2" in shown and "Warning" not in shown
    assert "Warning" not in write_report(tmp_path, baseline=["learning_rate=1e-1"])
    shown = write_report(tmp_path, baseline=["head=tree(arity=2)", "learning_rate=0.1"])
    assert re.search(r"full +0.1 +4 +-0.11", shown)


def test_a_baseline_that_differs_in_more_than_the_named_setting_is_flagged(tmp_path, no_figures):
    write_replicas(tmp_path / "a", [0.5, 0.6], learning_rate=0.1)
    write_replicas(tmp_path / "b", [0.7, 0.9], "tree", learning_rate=0.2)
    shown = write_report(tmp_path, baseline=["head=full"])
    assert "+0.250" in shown and "also differs from its baseline in learning_rate" in shown


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"baseline": ["full"]}, "KEY=VALUE"),
        ({"baseline": ["haed=full"]}, "Did you mean 'head'"),
        ({"baseline": ["head=a/b"]}, "The runs have full, tree"),
        ({"baseline": ["steps=20"]}, "Every run has"),
        ({"baseline": ["head=tree"]}, "--baseline=head.arity=2"),
        ({"metrics": ["accuracy"]}, "Did you mean 'test/accuracy'"),
        ({"format": "svg"}, "pdf, png"),
    ],
)
def test_a_mistaken_option_is_named_and_nothing_is_written(tmp_path, options, message):
    for head in ("full", "tree(arity=2)", "tree(arity=4)"):
        write_replicas(tmp_path / head, [0.5, 0.6], head)
    with pytest.raises(InputError, match=message):
        write_report(tmp_path, **options)
    assert all(path.is_dir() for path in tmp_path.iterdir())


def test_the_command_writes_chosen_columns_shared_settings_latex_and_pdf(tmp_path, capsys):
    for head in ("log_n(base=2)", "other(base=2)"):
        write_replicas(tmp_path / head, [0.5, 0.6], head, note="5% & more")
    flags = ["--metric=test/accuracy@99", "--metric=train/*", "--baseline=head=other"]
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    assert command.run(parser.parse_args([str(tmp_path), *flags, "--format=pdf"])) == 0
    shown, latex = capsys.readouterr().out, (tmp_path / "report.tex").read_text()
    assert " ".join(shown.split()).startswith(
        "head n test/accuracy@99 worst solved train/tokens_per_second log"
    )
    assert "All runs have steps=20, replicas=2, note=5% & more, head.base=2." in shown
    assert (
        latex.count(r"\begin{tabular}{lr") == 2 and r"log\_n & 2 & 0.550 (0.000 to 1.000)" in latex
    )
    assert r"5\% \& more" in latex and not list(tmp_path.glob("*.png"))
    figure = (tmp_path / "accuracy_by_length.pdf").read_bytes()
    assert figure.startswith(b"%PDF") and b"/Type3" not in figure
    assert "(accuracy_by_length.pdf)" in (tmp_path / "report.md").read_text()


def test_latex_moves_the_settings_that_follow_from_the_language_below_the_table(
    tmp_path, no_figures
):
    for language, length in {"first": 1000, "dyck": 300}.items():
        for head in ("full", "tree"):
            config = {"language": language, "length": length}
            write_run(tmp_path / f"{language}_{head}", head=head, config=config)
    write_report(tmp_path)
    latex = (tmp_path / "report.tex").read_text()
    assert "\nhead & language & n & " in latex
    assert "% The runs with language=dyck have length=300.\n" in latex
    assert "| length |" in (tmp_path / "report.md").read_text()
    assert [row["language"] for row in read_csv(tmp_path)] == ["dyck", "dyck", "first", "first"]


def test_each_sequence_task_gets_a_panel_of_its_own(tmp_path):
    for generator, head in itertools.product(("copy", "recall"), ("full", "tree")):
        write_run(tmp_path / f"{generator}_{head}", head=head, config={"generator": generator})
    names = panels_and_labels(group_runs(find_runs(tmp_path)[0])[0])
    titles = ("generator=copy", "generator=recall")
    assert sorted(names) == list(itertools.product(titles, ("full", "tree")))


def test_a_user_s_own_latex_and_pdf_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(plots, "figure", lambda *_: Figure(figsize=(1, 1)))
    write_replicas(tmp_path / "run", [0.5, 0.6])
    (tmp_path / "report.tex").write_text("Mine")
    for _ in range(2):
        assert "no LaTeX was written" in write_report(tmp_path, format="pdf")
        (tmp_path / "report.md").unlink()
    assert (tmp_path / "report.tex").read_text() == "Mine"
    (tmp_path / "accuracy_by_length.pdf").write_text("%PDF")
    with pytest.raises(InputError, match=r"would overwrite .*\.pdf"):
        write_report(tmp_path, format="pdf")


def test_latex_gets_no_command_from_a_user_s_text():
    assert tables.escape_latex("[a_b] \\input{x} ^^M~$#\n--1 -2 ± 3") == (
        r"{[}a\_b{]} \textbackslash{}input\{x\} \textasciicircum{}\textasciicircum{}M"
        r"\textasciitilde{}\$\#\textbackslash{}n-{}-1 $-$2 $\pm$ 3"
    )


def test_points_stand_at_their_true_places_with_bands_and_guides_over_a_legend_that_fits():
    line = {10: estimate([1, 1]), 100: estimate([1, 0.55, 1], (0, 1))}
    names = [("", f"a_long_name_of_a_variant(with_an_argument={i}, " * 2) for i in range(5)]
    guides = {"train_lengths": {0: 10}, "chances": {0: 0.5}}
    plot = plots.Plot("length", "test/accuracy", [line] * 5, log_x=True, **guides)
    figure = plots.figure([plot], names)
    figure.draw_without_rendering()
    (axes,), legend = figure.axes, figure.legends[0].get_window_extent()
    *curves, train_length, chance = axes.lines
    places = [own.get_transform().transform((10, 1)) for own in curves]
    np.testing.assert_allclose(places, [axes.transData.transform((10, 1))] * 5)
    assert (train_length.get_xdata()[0], chance.get_ydata()[0]) == (10, 0.5)
    band = axes.collections[0].get_paths()[0].vertices[:, 1]
    assert (band.min(), band.max()) == (0.55, 1) and axes.get_ylabel() == "Test accuracy"
    assert axes.get_ylim()[0] < 0.5 and 1 < axes.get_ylim()[1] < 1.04
    drawn, listed = (
        [(own.get_color(), own.get_marker()) for own in lines[:5]]
        for lines in (curves, figure.legends[0].get_lines())
    )
    assert drawn == listed and len(set(drawn)) == 5
    assert legend.x0 >= 0 and legend.x1 <= figure.bbox.x1 and legend.y1 < axes.get_tightbbox().y0


def test_many_groups_get_panels_and_short_labels_that_tell_them_apart(tmp_path):
    grid = itertools.product(("/data/a/x", "/data/b/y"), ("full", "tree(arity=2)"), range(1, 8))
    for name, (source, head, rate) in enumerate(grid):
        write_run(
            tmp_path / str(name), head=head, config={"data": {"source": source}, "rate": rate}
        )
    names = panels_and_labels(group_runs(find_runs(tmp_path)[0])[0])
    assert len(set(names)) == 28 and len({title for title, _ in names}) == 4
    assert names[-1] == ("data.source=b/y, head=tree", "rate=7")
