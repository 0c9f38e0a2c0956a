import gzip
import unicodedata

import numpy as np
import pytest

from softmax_lab.data import parallel
from softmax_lab.data.parallel import Pair, ParallelSettings

ENGLISH, GERMAN = "a green dog\nthe cat\na dog\n", "ein grüner hund\ndie katze\nein hund\n"


def write(folder, names=("train", "valid", "test"), **changed):
    folder.mkdir(exist_ok=True)
    for name in names:
        for language, text in [("en", ENGLISH), ("de", GERMAN)]:
            content = changed.get(f"{name}_{language}", text)
            content = content.encode() if isinstance(content, str) else content
            (folder / f"{name}.{language}").write_bytes(content)
    return folder


def load(folder, **options):
    return parallel.load(ParallelSettings(source=str(folder), **options))


@pytest.mark.parametrize("tokenizer", ["words", "whitespace"])
@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + GERMAN,
        GERMAN.replace("\n", "\r\n"),
        GERMAN.replace("\n", "\r"),
        GERMAN.rstrip(),
        GERMAN + "\n \n",
        GERMAN.replace("\n", " \t\n"),
        GERMAN.replace(" ", "\u2028"),
        GERMAN.replace(" ", "\f"),
        GERMAN.replace(" ", "\xa0"),
        unicodedata.normalize("NFD", GERMAN),
    ],
)
def test_how_a_side_was_saved_shifts_no_line(tmp_path, saved, tokenizer):
    clean = load(write(tmp_path / "clean"), tokenizer=tokenizer)
    assert clean.train[1] == Pair(["the", "cat"], ["die", "katze"])
    assert load(write(tmp_path / "语料 2", train_de=saved), tokenizer=tokenizer) == clean


@pytest.mark.parametrize(
    "names",
    [
        ("train", "tst2012", "tst2013"),
        ("train.lc.norm.tok", "val.lc.norm.tok", "test_2016_flickr.lc.norm.tok"),
        ("train.de-en", "dev.de-en", "test.de-en"),
    ],
)
def test_the_usual_file_names_are_found(tmp_path, names):
    corpus = load(write(tmp_path, names, **{f"{names[2]}_de": "x\ny\nz"}))
    assert [pair.target for pair in corpus.test] == [["x"], ["y"], ["z"]]
    assert corpus.valid == corpus.train


def test_a_compressed_side_is_read(tmp_path):
    clean = load(write(tmp_path))
    (tmp_path / "train.de").unlink()
    (tmp_path / "train.de.gz").write_bytes(gzip.compress(GERMAN.encode()))
    assert load(tmp_path).checksum() == clean.checksum()


def test_lengths_select_the_pairs_and_those_left_out_are_counted(tmp_path):
    folder = write(tmp_path, train_de="ein grüner hund\n\nein hund\n")
    corpus = load(folder, max_train_length=2, min_test_length=3)
    assert (corpus.train, corpus.left_out) == ([Pair(["a", "dog"], ["ein", "hund"])], 2)
    assert [pair.source for pair in corpus.test] == [["a", "green", "dog"]]
    assert len(corpus.valid) == 3


@pytest.mark.parametrize(
    ("changed", "options", "message"),
    [
        ({"valid_de": GERMAN + "mehr\n"}, {}, r"valid\.en has 3 lines, but .*valid\.de has 4"),
        ({"valid_de": "\n" + GERMAN}, {}, "has 3 lines, but"),
        ({"test_en": "\n\n\n"}, {}, r"test\.en is empty"),
        ({"train_de": GERMAN.encode("utf-16")}, {}, r"train\.de .*data\.encoding"),
        ({"valid_en": "a\n" + "b " * 1001 + "\nc"}, {}, "line 2 has 1,001 tokens"),
        ({"train_en": "a\n" + "b " * 1001 + "\nc"}, {"max_train_length": 2000}, "line 2 has"),
        ({"test_en": "\n" + ENGLISH, "test_de": GERMAN + "\n\n"}, {}, "Line 1 of .* line 4 of"),
        ({}, {"target_language": "fr"}, r"no files named like train\.fr\. Set .*target_language"),
        ({}, {"target_language": "en"}, "must differ"),
        ({}, {"max_train_length": 1}, "data.max_train_length"),
        ({}, {"min_test_length": 4}, "data.min_test_length"),
    ],
)
def test_bad_parallel_text_is_refused_with_its_cause(tmp_path, changed, options, message):
    with pytest.raises(ValueError, match=message):
        load(write(tmp_path, **changed), **options)


@pytest.mark.parametrize("words", [1001, 60_000])
def test_a_training_line_of_any_length_is_left_out(tmp_path, words):
    corpus = load(write(tmp_path, train_en="a\n" + "b " * words + "\nc"))
    assert corpus.train == [Pair(["a"], ["ein", "grüner", "hund"]), Pair(["c"], ["ein", "hund"])]
    assert corpus.left_out == 1


def test_a_spelt_out_eos_is_no_part_of_a_sentence(tmp_path):
    clean = load(write(tmp_path))
    assert load(write(tmp_path, train_de=GERMAN.replace("\n", " <eos>\n"))) == clean


def test_one_file_cannot_be_both_sides(tmp_path):
    for name in ("train", "valid", "test"):
        (tmp_path / f"{name}.en.de").write_text(ENGLISH)
    with pytest.raises(ValueError, match="both sides"):
        load(tmp_path)


def long_sides(seed):
    """Two hundred pairs whose lengths agree as loosely as those of real translations."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(4, 30, 200)
    noisy = np.ceil(1.3 * lengths * rng.lognormal(0, 0.2, 200)).astype(int)
    return (["w " * length for length in side] for side in (lengths, noisy))


def load_sides(folder, english, german):
    text = {"train_en": english, "train_de": german}
    return load(write(folder, **{name: "\n".join(own) + "\n" for name, own in text.items()}))


@pytest.mark.parametrize(
    ("english", "german"), [(0, 200), (200, 0), (0, 3), (197, 200), (30, 170), (170, 30)]
)
def test_a_stray_blank_line_on_each_side_is_named(tmp_path, english, german):
    sides = list(long_sides(english))
    for side, place in zip(sides, (english, german), strict=True):
        side.insert(place, "")
    with pytest.raises(ValueError, match=rf"Line {english + 1} of .*en and line {german + 1} of"):
        load_sides(tmp_path, *sides)


def test_a_header_on_one_side_is_noticed_by_the_lengths(tmp_path):
    english, german = long_sides(0)
    with pytest.raises(ValueError, match=r"out of step .* line n -1 of the second"):
        load_sides(tmp_path, ["english", *english], [*german, ""])


@pytest.mark.parametrize(("english", "german"), [(0, 199), (30, 170), (50, 51)])
def test_missing_translations_shift_nothing_and_are_left_out(tmp_path, english, german):
    sides = list(long_sides(german))
    sides[0][english] = sides[1][german] = ""
    assert load_sides(tmp_path, *sides).left_out == 2


def test_pairs_that_lengths_cannot_judge_are_left_out_and_counted(tmp_path):
    corpus = load_sides(tmp_path, ["a", "", "b", "c", "d"], ["w", "x", "y", "", "z"])
    assert corpus.train == [Pair(["a"], ["w"]), Pair(["d"], ["z"])]
    assert corpus.report()["left_out"]["pairs"] == 3


def test_a_split_without_files_is_held_out_by_its_source_sentences(tmp_path):
    for side in ("en", "de"):
        (tmp_path / f"all.{side}").write_text("".join(f"{side} {n % 100}\n" for n in range(300)))
    corpus = load(tmp_path)
    sources = [{p.source[1] for p in own} for own in (corpus.train, corpus.valid, corpus.test)]
    assert all(sources) and sum(map(len, sources)) == 100
