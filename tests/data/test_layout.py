import gzip
import json

import numpy as np
import pytest

from softmax_lab.data import sources
from softmax_lab.data.settings import DataSettings
from softmax_lab.errors import InputError


def save(folder, names):
    """Each file's text is its own name. A table has it in two rows."""
    for name in names.split():
        text = (json.dumps({"text": name}) + "\n") * 2 if ".json" in name else name
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(
            gzip.compress(text.encode()) if ".gz" in name else text.encode()
        )


def load(source, tokenizer="bytes", **options):
    return sources.load(DataSettings(source=str(source), tokenizer=tokenizer, **options))


def read(source, **options):
    loaded = load(source, **options)
    texts = map(loaded.tokenizer.decode, (loaded.train, loaded.valid, loaded.test))
    return " | ".join(text.replace("<|endoftext|>", " ").strip() for text in texts)


def files(source, **options):
    """The names of each split's files, and then of those left out."""
    found = sources.files(DataSettings(source=str(source), **options))
    root = next(p for p in found.files[0].parents if p.name == "data" and p.parent.name != "data")
    groups = [*found.splits, found.left_out]
    return " | ".join(" ".join(str(p.relative_to(root)) for p in own) or "-" for own in groups)


ARTICLES = " ".join(f"article{n:03}.md" for n in range(200))


@pytest.mark.parametrize(
    "splits",
    [
        "a.txt b/c.md b/d/e.txt.gz f g.TXT | - | - | -",
        "train.jsonl | - | eval.jsonl | -",
        "trainData.txt | valData.txt | testData.txt | -",
        "train.txt | val.txt | - | -",
        "trainset.csv | devset.csv | held_out.csv | -",
        "ptb.train.txt | ptb.valid.txt | ptb.test.txt | -",
        "corpus.train | corpus.dev | corpus.test | -",
        "training_data.train.txt | training_data.valid.txt | training_data.test.txt | -",
        "my_train_file.csv | validation1.csv | evaluation-file.csv | -",
        "train/a.txt train/x/test.txt | dev/a.txt | test/a.txt test/b.jsonl | -",
        "x/train-00000-of-00002-0fe3.parquet x/train-00001-of-00002-dad1.parquet | - | - | -",
        "a.txt contest.txt | - | test.txt | -",
        "reviews.jsonl | - | reviews_test.jsonl | -",
        "train.txt | valid.txt | test.txt | input.txt requirements-dev.txt train.bin train.py",
        "a.txt b.txt | - | - | README.md cover.png dataset_info.json metadata.csv",
        f"{ARTICLES} dev-diary.md strength-training.md turing-test.md | - | - | -",
        f"{ARTICLES} | - | test.md | -",
    ],
    ids=lambda splits: splits[-60:],
)
def test_files_go_to_the_splits_that_their_paths_name(tmp_path, splits):
    save(folder := tmp_path / "data", splits.replace("|", "").replace(" -", ""))
    save(folder, ".git/HEAD .DS_Store ._train.txt a.txt~ _metadata _SUCCESS _temporary/a.txt")
    (folder / "loop").symlink_to(folder)
    assert files(folder) == splits


@pytest.mark.parametrize(
    "names",
    [
        "train.txt train_log.txt valid.txt test.txt",
        "train.txt train.jsonl test.txt",
        "ptb.train.txt ptb.char.train.txt ptb.test.txt",
        "train.txt train_and_test.txt",
        "strength-training.md turing-test.md a.md",
        f"train.txt test.txt {ARTICLES}",
    ],
    ids=lambda names: names[:40],
)
def test_names_that_allow_two_readings_are_refused_until_the_keys_settle_them(tmp_path, names):
    save(folder := tmp_path / "data", names)
    with pytest.raises(InputError, match=r"train.*data\.valid and data\.test"):
        load(folder)
    held_out, *others = names.split()
    expected = f"{' '.join(sorted(others))} | - | {held_out} | -"
    assert files(folder, test=str(folder / held_out)) == expected


def test_a_glob_takes_what_it_matches_and_keeps_named_splits_apart(tmp_path):
    save(folder := tmp_path / "data", "a.py x/__init__.py x/y/c.py d.txt [e].txt")
    assert files(folder / "**/*.py") == "a.py x/__init__.py x/y/c.py | - | - | -"
    save(folder, "test.c train_1.c train_2.c valid.c")
    assert read(folder / "*.c") == "train_1.c train_2.c | valid.c | test.c"
    with pytest.raises(InputError, match="no file matches"):
        load(folder / "*.rs")
    with pytest.raises(InputError, match=r"\[e\]\.txt is too small"):
        load(folder / "[e].txt")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("train.py valid.txt test.txt", "no file to train on"),
        ("a.py b.py", "no texts or tables.*give a glob"),
        ("a.txt b.txt c.txt index.csv", r"index\.csv has no column"),
        ("train.bin", r"no val\.bin"),
    ],
)
def test_a_folder_that_cannot_be_read_is_refused(tmp_path, names, message):
    save(tmp_path / "data", names)
    with pytest.raises(InputError, match=message):
        load(tmp_path / "data")


def test_what_runs_and_sweeps_write_is_no_part_of_the_corpus(tmp_path):
    save(folder := tmp_path / "data", "a.txt report.md notes/b.txt")
    before = files(folder)
    ours = ".lock metrics.jsonl config.json checkpoints/7/d/0 report.md train.log"
    save(folder, " ".join(f"runs/{run}/{name}" for run in "ab" for name in ours.split()))
    save(folder, "runs/report.csv")
    assert files(folder) == files(folder / "**/*") == before


@pytest.mark.parametrize("tokenizer", ["bytes", "whitespace"])
@pytest.mark.parametrize("given", ["valid", "test"])
def test_a_split_without_a_file_is_the_end_of_the_training_text(tmp_path, tokenizer, given):
    (tmp_path / "train.txt").write_text("a " * 94 + "b b b b b\n")
    (tmp_path / f"{given}.txt").write_text("a a\n")
    loaded = load(tmp_path, tokenizer)
    cut = loaded.test if given == "valid" else loaded.valid
    assert set(loaded.tokenizer.decode(getattr(loaded, given)).split()) == {"a"}
    assert "a" not in loaded.tokenizer.decode(cut).split()
    assert loaded.report()[given]["files"] == 1 and loaded.report()["train"]["tokens"] > 90


def table(path, texts, **options):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return [own.split() for own in read(path, **options).split("|")]


def test_held_out_documents_do_not_depend_on_the_order_and_copies_stay_together(tmp_path):
    texts = [f"{topic}{n}" for topic in "abcd" for n in range(250)]
    found = table(tmp_path / "a.jsonl", texts)
    assert sorted(sum(found, [])) == sorted(texts)  # noqa: RUF017
    assert all(30 < len(own) < 70 and {text[0] for text in own} == set("abcd") for own in found[1:])
    again = table(tmp_path / "b.jsonl", [f"{text}\n" for text in texts[::-1]] + texts)
    assert list(map(set, again)) == list(map(set, found))
    assert table(tmp_path / "a.jsonl", texts, holdout="last")[2] == texts[950:]


@pytest.mark.parametrize("count", range(20, 30))
def test_few_documents_leave_no_split_empty(tmp_path, count):
    texts = [f"{count}:{n}" for n in range(count)]
    found = table(tmp_path / "a.jsonl", texts)
    assert all(found) and sorted(sum(found, [])) == sorted(texts)  # noqa: RUF017


def test_a_preface_and_two_books_are_cut_as_one_running_text(tmp_path):
    for name, text in {"0.txt": "p" * 20, "1.txt": "a" * 990, "2.txt": "b" * 990}.items():
        (tmp_path / name).write_text(text)
    assert read(tmp_path) == f"{'p' * 20} {'a' * 990} {'b' * 790} | {'b' * 100} | {'b' * 100}"


def test_moving_a_document_to_another_split_invalidates_the_cache(tmp_path):
    save(folder := tmp_path / "data", "train/a train/b valid/c test/d")
    assert read(folder) == "train/a train/b | valid/c | test/d"
    (folder / "train/b").rename(folder / "valid/b")
    assert read(folder) == "train/a | train/b valid/c | test/d"


def test_llm_cs_shards_are_read_without_their_headers(tmp_path):
    shards = {
        "web_train_000001": [1, 2, 3],
        "web_train_000002": [4],
        "web_val_000000": [5, 6, 7, 8],
    }
    for name, ids in shards.items():
        header = np.pad(np.int32([20240520, 1, len(ids)]), (0, 253))
        (tmp_path / f"{name}.bin").write_bytes(header.tobytes() + np.uint16(ids).tobytes())
    loaded = load(tmp_path)
    assert [x.tolist() for x in (loaded.train, loaded.valid, loaded.test)] == [
        [1, 2, 3, 4],
        [5, 6],
        [7, 8],
    ]


def nano_gpt(folder, dtype="<u2", **splits):
    save(folder, "input.txt prepare.py readme.md")
    for name, ids in splits.items():
        np.array(ids, dtype).tofile(folder / f"{name}.bin")
    return folder


def test_nanogpts_ids_are_kept_and_val_is_halved_between_documents(tmp_path):
    train, valid = [5, 256, 200, 7] * 9, [97, 98, 256, 99, 100, 101, 102, 256]
    loaded = load(folder := nano_gpt(tmp_path / "data", train=train, val=valid))
    found = [split.tolist() for split in (loaded.train, loaded.valid, loaded.test)]
    assert (found, loaded.test_bytes) == ([train, valid[:3], valid[3:]], 4)
    loaded = load(nano_gpt(folder, test=[65, 66]))
    assert (loaded.valid.tolist(), loaded.test.tolist()) == (valid, [65, 66])


@pytest.mark.parametrize(
    ("options", "tokenizer", "message"),
    [
        ({}, "words", r"set data\.tokenizer to the tokenizer\.json"),
        ({}, "bpe", r"set data\.tokenizer to the tokenizer\.json"),
        ({"val": [1, 50256]}, "bytes", r"val\.bin holds the id 50,256.*only 257"),
        ({"val": []}, "bytes", r"val\.bin is empty"),
        ({"dtype": "<u4"}, "bytes", "bare ids of 16 bits"),
        ({"dtype": "u1"}, "bytes", "bare ids of 16 bits"),
    ],
)
def test_ids_that_the_tokeniser_did_not_write_are_refused(tmp_path, options, tokenizer, message):
    folder = nano_gpt(tmp_path / "data", **{"train": range(1, 100), "val": [1, 2], **options})
    with pytest.raises(InputError, match=message):
        load(folder, tokenizer)
