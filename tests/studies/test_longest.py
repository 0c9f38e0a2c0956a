"""The longest length that holds, from run folders whose answers are worked out by hand."""

import csv
import dataclasses

import pytest

from softmax_lab.cli.main import execute, parse
from softmax_lab.errors import InputError
from softmax_lab.studies import longest
from softmax_lab.studies.groups import find_runs
from softmax_lab.studies.longest_report import write_longest
from softmax_lab.studies.points import read_points
from tests.studies.test_report import write_run


def write(folder, curve, *, scaling="sqrt_d", task="recall", bits=None, diverged=(), **config):
    seeds = len(curve[10])
    usual = {"generator": task, "model": "transformer", "learning_rate": 0.1}
    write_run(
        folder,
        config=usual | {"attention.scaling": scaling} | config,
        variants={"attention.scaling": scaling},
        replicas={"valid/bits": bits or [1] * seeds},
        curves={longest.CURVE: curve},
        diverged_replicas=list(diverged),
    )


def table(folder):
    return longest.table(longest.cells(find_runs(folder)[0]))


def test_a_variant_holds_until_half_of_its_seeds_first_fail(tmp_path):
    write(tmp_path / "a", {10: [1, 1, 0], 100: [0.9, 0.95, 0], 1000: [1, 0.89, 0]})
    write(tmp_path / "b", {10: [1, 1], 100: [1, 0], 1000: [1, 1]}, scaling="log_n")
    write(tmp_path / "c", {10: [1, 1, None]}, task="copy", diverged=[1, 2])
    write(tmp_path / "d", {10: [1], 100: [1], 1000: [1]}, model="lstm")
    assert table(tmp_path) == [
        ["Variant", "copy", "recall"],
        ["log_n", "not run", "10"],
        ["sqrt_d", "not learnt", "100"],
        ["sqrt_d, model=lstm", "not run", "1,000"],
        ["Shortest tested", "10", "10"],
        ["Longest tested", "10", "1,000"],
    ]


def test_an_accuracy_that_float32_rounds_down_still_counts(tmp_path):
    write(tmp_path / "a", {10: [0.98999995], 100: [0.89999998]})
    assert table(tmp_path)[1] == ["sqrt_d", "100"]


def test_a_variant_that_missed_its_training_length_is_given_no_reach(tmp_path):
    write(tmp_path / "a", {10: [0.98, 0.98, 1], 100: [0.95] * 3})
    assert table(tmp_path)[1] == ["sqrt_d", "not learnt"]


def test_a_variant_has_one_row_whatever_each_task_gives_it_and_a_task_shows_its_options(tmp_path):
    for name, (task, scaling) in enumerate(
        [("copy(subsets=True)", "mine(a=1)"), ("recall", "mine(a=2)"), ("recall", "sqrt_d")]
    ):
        variants = {"attention.scaling": scaling, "generator": task}
        config = variants | {"learning_rate": 0.1}
        entries = {"replicas": {"valid/bits": [1]}, "curves": {longest.CURVE: {10: [1]}}}
        write_run(
            tmp_path / str(name), config=config, variants=variants, diverged_replicas=[], **entries
        )
    assert table(tmp_path)[:2] == [
        ["Variant", "copy(subsets=True)", "recall"],
        ["mine", "10", "10"],
    ]


def test_a_row_keeps_its_name_whichever_other_runs_the_folder_holds(tmp_path):
    def run(name, task, positions):
        variants = {"attention.scaling": "sqrt_d", "model": f"transformer(positions={positions})"}
        config = variants | {"generator": task, "learning_rate": 0.1}
        entries = {"replicas": {"valid/bits": [1]}, "curves": {longest.CURVE: {10: [1]}}}
        write_run(
            tmp_path / name, config=config, variants=variants, diverged_replicas=[], **entries
        )

    run("a", "copy", "mine")
    run("b", "recall", "mine")
    assert table(tmp_path)[1:-2] == [["sqrt_d, positions=mine", "10", "10"]]
    run("c", "recall", "alibi(share=0.5)")
    assert table(tmp_path)[1:-2] == [
        ["sqrt_d", "not run", "10"],
        ["sqrt_d, positions=mine", "10", "10"],
    ]
    run("d", "recall", "alibi(share=1.0)")
    assert [row[0] for row in table(tmp_path)[1:3]] == [
        "sqrt_d, model.positions.share=0.5",
        "sqrt_d, model.positions.share=1.0",
    ]


def test_the_validation_seeds_alone_choose_the_rate_and_are_not_shown(tmp_path, capsys):
    write(tmp_path / "a", {10: [1, 1, 1], 100: [1, 1, 1]}, bits=[0.3, 0.3, 0], learning_rate=0.1)
    write(tmp_path / "b", {10: [0, 0, 1], 100: [1, 1, 0.5]}, bits=[0.4, 0.1, 9], learning_rate=0.2)
    write(tmp_path / "c", {10: [1, 1, 1]}, bits=[0, 0, 0], learning_rate=0.3, diverged=[0])
    for _ in range(2):  # A report replaces its own files.
        assert execute(parse(["report", str(tmp_path), "--longest"])) == 0
    assert "| sqrt_d | 10 |" in (tmp_path / "longest.md").read_text()
    assert r"sqrt\_d & 10" in (tmp_path / "longest.tex").read_text()
    assert (tmp_path / "longest.png").is_file() and "Longest tested" in capsys.readouterr().out
    with (tmp_path / "longest.csv").open() as stream:
        shown = [(row["learning_rate"], row["accuracy"]) for row in csv.DictReader(stream)]
    assert shown == [("0.2", "1"), ("0.2", "0.5")]


def test_what_cannot_be_tabulated_or_replaced_is_refused(tmp_path):
    write_run(tmp_path / "text")
    with pytest.raises(InputError, match="needs finished runs that have the curve"):
        write_longest(tmp_path)
    write(tmp_path / "a", {10: [1, 1]})
    (tmp_path / "longest.csv").write_text("mine")
    with pytest.raises(InputError, match="would overwrite"):
        write_longest(tmp_path)
    write(tmp_path / "b", {10: [1, 1]}, learning_rate=0.2)
    with pytest.raises(InputError, match="leaves none to show"):
        write_longest(tmp_path)


def study(config="sweep_length", **flags):
    points = read_points(config, {k.replace("__", "."): v for k, v in flags.items()}, [])
    return {point.name: point.settings for point in points}


def task_of(settings):
    return getattr(settings, "generator", None) or settings.language


def test_a_new_variant_is_the_baseline_with_one_change_in_folders_of_its_own():
    whole, mine = study(), study(attention__scaling="mup")
    assert len(mine) == 6 and not mine.keys() & whole.keys()
    for settings in mine.values():
        baseline = dataclasses.replace(settings.attention, scaling="sqrt_d")
        assert dataclasses.replace(settings, attention=baseline) in whole.values()


@pytest.mark.parametrize(
    "flags, tasks, runs",
    [
        ({"model": "lstm"}, {"first"}, 1),
        ({"model": "set_reader(width=8)"}, {"max_retrieval"}, 1),
        ({"generator": "recall(values=4)"}, {"recall(values=4)"}, 10),
        ({"language": "parity", "model__positions": "rotary"}, {"parity"}, 1),
    ],
)
def test_a_flag_runs_the_part_of_the_study_that_it_applies_to(flags, tasks, runs):
    points = study(**flags)
    assert {task_of(settings) for settings in points.values()} == tasks and len(points) == runs


def test_a_position_scheme_runs_wherever_the_input_has_an_order():
    tasks = [task_of(settings) for settings in study(model__positions="rotary").values()]
    assert all("model.positions=rotary" in name for name in study(model__positions="rotary"))
    assert len(set(tasks)) == 5 and "max_retrieval" not in tasks


def test_the_quick_study_is_a_part_of_the_whole_one():
    quick, whole = study("sweep_length_quick"), study()
    assert len(quick) == 20 and all(whole[name] == settings for name, settings in quick.items())


def test_a_run_is_found_by_its_checksum_however_its_long_name_was_shortened(tmp_path):
    first = read_points("sweep_length_quick", {}, [])[0].name
    (folder := tmp_path / f"other~{first.partition('~')[2]}").mkdir()
    assert read_points("sweep_length_quick", {}, [], tmp_path)[0].name == folder.name
