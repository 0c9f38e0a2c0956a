import shutil

import pytest

from softmax_lab.data import flare, labelled
from softmax_lab.errors import InputError

STRINGS, LABELS = "(0 )0\n\n(1 (0\n)1\n\n", "1\n1\n0\n0\n1\n"


def write(folder, strings=STRINGS, labels=LABELS, encoding="utf-8"):
    """A language's folder in which every split holds the same strings."""
    for place in (".", *(f"datasets/{s}" for s in ("validation-short", "validation-long", "test"))):
        (folder / place).mkdir(parents=True, exist_ok=True)
        (folder / place / "main.tok").write_bytes(strings.encode(encoding))
        (folder / place / "labels.txt").write_bytes(labels.encode(encoding))
        (folder / place / "next-symbols.jsonl").write_text("{}")
    return folder


def load(folder, **settings):
    assert flare.is_flare(folder)
    return flare.load(folder, labelled.LabelledSettings(**settings), max_length=5)


@pytest.mark.parametrize(
    ("strings", "labels", "encoding"),
    [
        (STRINGS, LABELS, "utf-8"),
        (
            "\ufeff" + STRINGS.replace("\n", " \r\n"),
            "\ufeff" + LABELS.replace("\n", "\r\n"),
            "utf-8",
        ),
        (STRINGS.replace(" ", "\t ") + "\n\n", LABELS.strip(), "utf-8"),
        (STRINGS, LABELS + "\n", "utf-16"),
    ],
    ids=range(4),
)
def test_long_symbols_and_empty_strings_are_read_however_saved(tmp_path, strings, labels, encoding):
    splits, alphabet = load(write(tmp_path, strings, labels, encoding), encoding=encoding)
    assert alphabet == ("(0", "(1", ")0", ")1")
    assert list(splits) == ["train", "valid", "test", "valid_long"]
    for split in splits.values():
        assert [string.tolist() for string in split.strings] == [[0, 2], [], [1, 0], [3], []]
        assert split.labels.tolist() == [True, True, False, False, True]


def test_the_alphabet_comes_from_every_split_unless_it_is_given(tmp_path):
    write(tmp_path, "b a\n", "1\n")
    shutil.rmtree(tmp_path / "datasets/validation-long")
    (tmp_path / "datasets/test/main.tok").write_text("c\n")
    assert load(tmp_path)[1] == "abc"
    assert load(tmp_path, alphabet="cba")[0]["train"].strings[0].tolist() == [1, 2]
    with pytest.raises(InputError, match=r"lacks \['c'\]"):
        load(tmp_path, alphabet="ab")


@pytest.mark.parametrize(
    ("strings", "labels", "message"),
    [
        (STRINGS.replace("\n\n", "\n"), LABELS, "3 lines, but labels.txt has 5"),
        (STRINGS + "(0\n", LABELS, "6 lines, but labels.txt has 5"),
        (STRINGS, "1\n\n0\n0\n1\n", "line 2: '' is neither"),
        (STRINGS, "", "is empty"),
        ("a " * 6, "1", "line 1: over 5 symbols"),
        ("".join(f"{n:b}\n" for n in range(300)), "1\n" * 300, "spaces must separate"),
    ],
    ids=range(6),
)
def test_a_mistake_is_named(tmp_path, strings, labels, message):
    with pytest.raises(InputError, match=message):
        load(write(tmp_path, strings, labels))


def test_a_path_just_beside_the_right_one_is_named(tmp_path):
    folder = write(tmp_path / "dyck")
    for path, message in {
        tmp_path: "Give one of them, such as .*dyck",
        folder / "main.tok": "Give its folder",
        folder / "datasets/test": "There is no .*validation-short",
    }.items():
        with pytest.raises(InputError, match=message):
            load(path)
