import csv
import html
import json
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from matplotlib.figure import Figure
from PIL import Image
from scipy import stats

import softmax_lab
from softmax_lab.errors import InputError
from softmax_lab.studies import figures, plots, tables
from softmax_lab.studies.groups import find_runs, group_runs, telling_keys
from softmax_lab.studies.report import write_report
from softmax_lab.training.run_folder import RunFolder
from tests.toy_task import edit


def write_run(folder, score=1.0, *, head="full", config=None, **entries):
    """A run folder written by hand from the manual, without checkpoints."""
    folder.mkdir(parents=True)
    config = {"seed": 0, "steps": 20, "devices": 1, "head": head, **(config or {})}
    summary = {
        "format_version": 1,
        "status": "finished",
        "step": 20,
        "metrics": {"test/perplexity": score, "train/tokens_per_second": 100 * score},
        "curves": {"test/perplexity_by_rank": {"10": score, "100": 9 * score}},
        "variants": {"head": head},
        "data_checksum": "same",
        "vocab_size": 100,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "summary.json").write_text(json.dumps(summary | entries))
    rows = [{"step": s, "seconds": s * score, "train/loss": score / s} for s in (10, 20)]
    (folder / "metrics.jsonl").write_text("\n".join(map(json.dumps, rows)) + '\n{"step": 3')


def read_csv(folder):
    with (folder / "report.csv").open(newline="") as stream:
        return list(csv.DictReader(stream))


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr(figures, "draw_all", lambda groups, folder, format: [])


def test_read_runs_gives_a_flat_record_for_each_seed_and_replica(tmp_path):
    write_run(tmp_path / "a", 2.0, head="sampled(n=64)", config={"seed": 7})
    scores = {"replicas": {"test/perplexity": [3, 4]}, "diverged_replicas": [1], "curves": {}}
    write_run(tmp_path / "b", config={"replicas": 2}, **scores)
    alone, sound, lost = softmax_lab.read_runs(str(tmp_path))
    wanted = {"run": "a", "seed": 7, "head": "sampled", "head.n": 64, "test/perplexity@100": 18}
    assert wanted.items() <= alone.items()
    assert (sound["replica"], sound["status"], sound["test/perplexity"]) == (0, "finished", 3)
    assert lost["status"] == "diverged" and np.isnan(lost["test/perplexity"])


def test_groups_get_means_intervals_figures_and_a_list_of_what_is_missing(tmp_path):
    scores = [1 / 3, 2.5, 4.0]
    for seed, score in enumerate(scores):
        write_run(tmp_path / f"a{seed}", score, head="sampled(n=64)", config={"seed": seed})
    write_run(tmp_path / "lost", 9e9, head="sampled(n=64)", config={"seed": 3}, status="diverged")
    write_run(tmp_path / "deep" / "alone", 7.0, head="sampled(n=512)")
    write_run(tmp_path / "slow", head=r"sampled(n='$\\frac 字')", status="interrupted", step=5)
    (tmp_path / "queued").mkdir()
    (tmp_path / "queued" / "point.json").write_text("{}")
    shown = write_report(tmp_path)

    many, one, none = read_csv(tmp_path)
    assert [many[key] for key in ("head.n", "n", "diverged", "unfinished")] == ["64", "3", "1", "0"]
    found = [float(many[f"test/perplexity{part}"]) for part in ("", "_ci95_low", "_ci95_high")]
    interval = stats.ttest_1samp(scores, 0).confidence_interval()
    assert found == pytest.approx([np.mean(scores), *interval], rel=1e-12)
    assert (one["head.n"], one["test/perplexity"], one["test/perplexity_ci95_low"]) == (
        "512",
        "7.0",
        "",
    )
    assert (none["n"], none["unfinished"], none["test/perplexity"]) == ("0", "1", "")

    page = (tmp_path / "report.md").read_text()
    for text in (
        "2.28 ± 4.58",
        "Diverged: lost",
        "slow, saved at step 5 of 20",
        "queued. It has not",
    ):
        assert text in shown
        assert text in page
    assert "Warning" not in shown
    pictures = re.findall(r"!\[.*\]\((.*)\)", page)
    assert len(pictures) == 4
    assert all(np.asarray(Image.open(tmp_path / name)).std() > 0 for name in pictures)

    group = group_runs(find_runs(tmp_path)[0])[0][0]
    step, seconds, loss = group.histories()["train/loss"][1]
    assert (step, seconds, loss.mean) == pytest.approx((20, 20 * found[0], found[0] / 20))
    assert group.curve("test/perplexity_by_rank")[100].mean == pytest.approx(9 * found[0])


def test_each_sound_replica_counts_as_a_seed(tmp_path, no_figures):
    replicas = {"test/perplexity": [1.0, None, 2.0, 6.0]}
    write_run(tmp_path / "run", config={"replicas": 4}, replicas=replicas, diverged_replicas=[1])
    assert "Diverged: replicas 1 of run" in write_report(tmp_path / "run")
    (row,) = read_csv(tmp_path / "run")
    assert (row["n"], row["diverged"], row["test/perplexity"]) == ("3", "1", "3.0")


def test_runs_on_other_data_are_flagged_and_never_pooled(tmp_path, no_figures):
    write_run(tmp_path / "a")
    write_run(tmp_path / "b", config={"seed": 1}, data_checksum="other", vocab_size=5)
    shown = write_report(tmp_path)
    assert "different data" in shown
    assert "different vocabularies" in shown
    assert [row["n"] for row in read_csv(tmp_path)] == ["1", "1"]


def test_alphabets_of_two_sizes_are_no_warning_where_there_is_no_perplexity(tmp_path, no_figures):
    for name, size in {"parity": 2, "dyck": 4}.items():
        metrics = {"test/accuracy": 1.0}
        write_run(tmp_path / name, config={"language": name}, metrics=metrics, vocab_size=size)
    assert "vocabularies" not in write_report(tmp_path)


def test_devices_part_groups_only_when_swept_and_a_copy_is_not_a_seed(tmp_path, no_figures):
    write_run(tmp_path / "a")
    write_run(tmp_path / "b", config={"seed": 1, "devices": 4})
    write_run(tmp_path / "copy")
    assert "copy repeats" in write_report(tmp_path)
    assert [row["n"] for row in read_csv(tmp_path)] == ["2"]
    write_run(tmp_path / "c", config={"devices": 4})
    write_report(tmp_path)
    assert [(row["devices"], row["n"]) for row in read_csv(tmp_path)] == [("1", "1"), ("4", "2")]


def test_links_to_runs_are_followed_once(tmp_path):
    write_run(tmp_path / "elsewhere")
    (tmp_path / "chosen").mkdir()
    for name, target in {"a": "elsewhere", "b": "elsewhere", "loop": "chosen"}.items():
        (tmp_path / "chosen" / name).symlink_to(tmp_path / target)
    assert [run.name for run in find_runs(tmp_path / "chosen")[0]] == ["a"]


def test_labels_leave_out_arguments_that_follow_from_the_name(tmp_path):
    filled = {"full": "full", "nce": "nce(size=9)"}
    filled |= {f"tree(arity={arity})": f"tree(arity={arity}, size=1)" for arity in (2, 8)}
    for head, whole in filled.items():
        write_run(tmp_path / head, head=head, variants={"head": whole})
    assert telling_keys(group_runs(find_runs(tmp_path)[0])[0]) == ["head", "head.arity"]


@pytest.mark.parametrize("name", ["report.md", "report.csv", "quality_by_speed.png"])
def test_a_report_overwrites_no_file_that_it_did_not_write(tmp_path, name):
    write_run(tmp_path / "run")
    (tmp_path / name).write_text("Mine")
    with pytest.raises(InputError, match=f"would overwrite .*{name}"):
        write_report(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted([name, "run"])
    assert (tmp_path / name).read_text() == "Mine"


def test_a_report_replaces_its_own_files_and_those_of_the_first_release(tmp_path, monkeypatch):
    monkeypatch.setattr(plots, "figure", lambda *_: Figure(figsize=(1, 1)))
    write_run(tmp_path / "run")
    first = write_report(tmp_path)
    Figure(figsize=(1, 1)).savefig(tmp_path / "quality_by_speed.png")  # Linked, but not signed.
    assert write_report(tmp_path) == first
    (tmp_path / "report.md").unlink()
    assert write_report(tmp_path) == first


def test_runs_are_pooled_across_spellings_of_a_path_and_across_releases(tmp_path, no_figures):
    def write(seed, source, filled, **entries):
        config = {"task": "language_model", "seed": seed, "data": {"source": source}}
        write_run(tmp_path / str(seed), config=config | entries, variants={"head": filled})

    write(0, "a.txt", "full(smoothing=0.0)")
    write(1, "./a.txt", "full(smoothing=0.0, cap=None)", microbatches=1, tie_embeddings=False)
    write(2, "/data/a.txt", "full(smoothing=0.0, cap=None)")
    write(3, "a.txt", "full(smoothing=0.0, cap=30)", head="full(cap=30)")
    write_report(tmp_path)
    assert [(row["head.cap"], row["n"]) for row in read_csv(tmp_path)] == [("30", "1"), ("", "3")]


def test_an_edited_config_mislabels_no_row(tmp_path, no_figures):
    for name, rate in {"a": 0.1, "b": 0.2}.items():
        write_run(tmp_path / name, config={"learning_rate": rate})
        trained = json.loads((tmp_path / name / "config.json").read_text())
        edit(tmp_path / name / "summary.json", config=trained)
    edit(tmp_path / "b" / "config.json", learning_rate=0.1, seed=1)
    assert "The edit is ignored" in write_report(tmp_path)
    assert [row["learning_rate"] for row in read_csv(tmp_path)] == ["0.1", "0.2"]


def test_runs_with_two_versions_of_an_imported_file_are_never_pooled(tmp_path, no_figures):
    for seed, version in enumerate("aab"):
        write_run(tmp_path / str(seed), config={"seed": seed})
        imports = json.dumps({"imports": {version: "mine.py"}})
        (tmp_path / str(seed) / "fingerprints.json").write_text(imports)
    assert "other versions of --import=mine.py" in write_report(tmp_path)
    assert [row["n"] for row in read_csv(tmp_path)] == ["2", "1"]


def test_a_stored_run_that_ended_without_a_score_counts_as_diverged(tmp_path, no_figures):
    write_run(tmp_path / "a", 5.0)
    write_run(tmp_path / "b", config={"seed": 1}, metrics={"test/perplexity": None})
    entries = {"metrics": {"test/perplexity": None}, "replicas": {"test/perplexity": [None, 3.0]}}
    write_run(tmp_path / "c", config={"replicas": 2}, diverged_replicas=[], **entries)
    write_report(tmp_path)
    found = [(row["n"], row["diverged"], row["test/perplexity"]) for row in read_csv(tmp_path)]
    assert found == [("1", "1", "3.0"), ("1", "1", "5.0")]


def test_a_folder_with_no_readable_run_is_refused(tmp_path):
    with pytest.raises(InputError, match="no run to report"):
        write_report(tmp_path)
    write_run(tmp_path / "new", format_version=2)
    with pytest.raises(InputError, match="format_version 2"):
        write_report(tmp_path)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([*"a1_*`|\\[]()<>&~!#:\n\x1b", "&lt;", "<b>", "://"]), min_size=1))
def test_any_text_renders_from_markdown_as_itself(pieces):
    text = "".join(pieces)
    page = MarkdownIt("default", {"html": True}).render(
        tables.as_markdown([["h", "h"], [text, "x"]])
    )
    cell, other = re.findall("<td>(.*?)</td>", page)
    assert "<" not in cell
    assert (html.unescape(cell), other) == (tables.one_line(text), "x")


def test_a_spreadsheet_gets_no_formula_and_numbers_stay_numbers():
    row = ["=1+1", " @SUM(A1)", "-x", "a,\n=b", -0.1 - 0.2, float("nan")]
    (cells,) = csv.reader(tables.as_csv([row]).splitlines(keepends=True))
    assert cells == ["'=1+1", "' @SUM(A1)", "'-x", "a,\n=b", "-0.30000000000000004", ""]


def test_a_run_that_was_extended_is_not_pooled_with_a_fresh_one(tmp_path):
    filled = {"head": "full", "schedule": "cosine(floor=0.1)"}
    for seed, horizon in enumerate((10, 20)):
        write_run(tmp_path / str(seed), config={"seed": seed}, variants=filled, horizon=horizon)
    groups, _ = group_runs(find_runs(tmp_path)[0])
    assert len(groups) == 2 and telling_keys(groups) == ["horizon"]


def test_a_label_keeps_an_argument_that_is_not_the_default(tmp_path):
    write_run(tmp_path / "a")
    filled = {"head": "sampled(num_samples=64, proposal=unigram)"}
    write_run(tmp_path / "b", head="sampled(num_samples=64)", variants=filled)
    assert telling_keys(group_runs(find_runs(tmp_path)[0])[0]) == ["head", "head.num_samples"]


def test_an_infinite_perplexity_is_a_result(tmp_path):
    for seed, score in enumerate((np.inf, 5.0)):
        write_run(tmp_path / str(seed), config={"seed": seed})
        folder = RunFolder(tmp_path / str(seed))
        folder.write("summary", folder.read("summary") | {"metrics": {"test/perplexity": score}})
    assert "1e999" in (tmp_path / "0" / "summary.json").read_text()
    write_report(tmp_path)
    (row,) = read_csv(tmp_path)
    assert (row["n"], row["test/perplexity"]) == ("2", "inf")
