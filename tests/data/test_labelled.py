import gzip
import json

import numpy as np
import pytest

from softmax_lab.data import labelled
from softmax_lab.errors import InputError

ROWS = [(format(number, "b"), number % 2) for number in range(19)] + [("", 0)]
CLEAN = "".join(f"{string}\t{label}\n" for string, label in ROWS)


def load(path, **settings):
    return labelled.load(labelled.LabelledSettings(source=str(path), **settings), 50)[0]


def write(folder, content, name="strings.txt"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.parametrize("holdout", ["hash", "last"])
def test_one_file_is_split_without_losing_or_repeating_a_line(tmp_path, holdout):
    splits = load(write(tmp_path, CLEAN), holdout=holdout)
    assert all(len(split.labels) for split in splits)
    found = [
        ("".join(map(str, row[:length])), label)
        for split in splits
        for row, length, label in zip(*split.padded(), split.labels, strict=True)
    ]
    assert sorted(found) == sorted(ROWS)


@pytest.mark.parametrize(
    ("content", "name", "encoding"),
    [
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), "a.txt", "utf-8"),
        (CLEAN.replace("\n", " \r\r").rstrip(), "a.txt", "utf-8"),
        (CLEAN.replace("\t", ","), "a b.csv", "utf-8"),
        (CLEAN.replace("\t", " , "), "a.csv", "utf-8"),
        (CLEAN.replace("\t", "\u3000\xa0"), "字符串.txt", "utf-8"),
        (CLEAN.replace("\t", "\u2028\f"), "a.txt", "utf-8"),
        (CLEAN.replace("1", "1 "), "a.txt", "utf-8"),
        (gzip.compress(CLEAN.encode()), "a.txt.gz", "utf-8"),
        (CLEAN.encode("utf-16"), "a.txt", "utf-16"),
        ("string;Label\n" + CLEAN.replace("\t", ";"), "a.csv", "utf-8"),
        ('"x","label"\n' + "".join(f'"{s}","{label}"\n' for s, label in ROWS), "a.csv", "utf-8"),
        (CLEAN.replace("\t", ",").replace("\n", ",,\n") + ",,,\n", "a.csv", "utf-8"),
        (CLEAN.replace("\n", ".0\n"), "a.tsv", "utf-8"),
        (CLEAN.replace("\n\t", "\n"), "a.txt", "utf-8"),
    ],
    ids=range(14),
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, content, name, encoding):
    saved = load(write(tmp_path, content, name), encoding=encoding)
    assert labelled.checksum(saved) == labelled.checksum(load(write(tmp_path, CLEAN)))


def test_the_checksum_sees_a_changed_label(tmp_path):
    before = labelled.checksum(load(write(tmp_path, CLEAN)))
    assert labelled.checksum(load(write(tmp_path, CLEAN.replace("\t0", "\t1", 1)))) != before


def test_a_folder_gives_its_own_splits_in_any_alphabet(tmp_path):
    for name, line in (("train.txt", "(e\u0301) 1"), ("dev.txt", "é,, 0"), ("test.txt", ")( 0")):
        write(tmp_path, line, name)
    splits = load(tmp_path, alphabet="()é,")
    assert [split.strings[0].tolist() for split in splits] == [[0, 2, 1], [2, 3, 3], [1, 0]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1\f1\t0\n\n012 1\n", "line 3: '2' is not among .* data.alphabet"),
        ("0110\n", "line 1: cannot read"),
        ("string,class\n", "line 1: cannot read .* header"),
        ("01,1\nstring,label\n", "line 2: cannot read"),
        ("01\t1\n1\t\n", "line 2: cannot read"),
        ("01,0.5\n", "line 1: cannot read"),
        ("0 1 1,\n", "line 1: cannot read"),
        ("0,0110,0\n", "line 1: cannot read .* 3 columns"),
        ("01 2\n", "line 1: cannot read"),
        ("0" * 51 + " 1", "over 50 symbols"),
        ("\n\n", "is empty"),
        ("01 1\n", "at least 10"),
        (CLEAN.encode("utf-16"), r"strings\.txt .* data\.encoding"),
    ],
    ids=range(13),
)
def test_a_mistake_is_named(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        load(write(tmp_path, content))


def table(header, row):
    lines = (
        row.format(
            string=s, spaced=" ".join(s), label=label, truth=bool(label), n=n, odd=n * 7 % 20
        )
        for n, (s, label) in enumerate(ROWS)
    )
    return "\n".join([header, *lines])


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("text,labels", "{string},{label}"),
        ("sequence\ttarget", "{string}\t{truth}"),
        ("", "{string};{truth}"),
        ("", "{spaced} {truth}"),
        ("", "{string},{label:.18e}"),
        ("", "{label}\t{string}"),
        ("", "{label}\t{spaced}"),
        ("", "{truth},{string}"),
        ("Label,Text", "{label},{string}"),
        ("", "{n},{string},{label}"),
        ("", "{odd}\t{label}\t{string}"),
        ("", "{n} {string} {label}"),
        (",string,label", "{odd},{string},{label}"),
        ('"","x","y"', '"{n}","{string}",{truth}'),
        ("id,label,bits", "row{n},{label},{string}"),
        ("string\tparity\tlabel", "{string}\t0\t{label}"),
        ("label;string;score", "{label};{string};0,5"),
        ("w,is_odd,label,note", '{string},1,{label},"one, two"'),
        ("string label", "{spaced} {label}"),
        ("label string", "{label} {spaced}"),
        ("bit string\tlabel", "{string}\t\t{label}"),
        ("Parity, by hand\n\nstring,label", "{string},{label}"),
    ],
)
def test_the_string_and_the_label_are_found_in_any_layout(tmp_path, header, row):
    saved = load(write(tmp_path, table(header, row), "a.csv"))
    assert labelled.checksum(saved) == labelled.checksum(load(write(tmp_path, CLEAN)))


@pytest.mark.parametrize("header", ["string parity label", "b1,b2,b3,b4,label"])
def test_a_header_tells_columns_from_symbols(tmp_path, header):
    row = "0110 0 1\n" if " " in header else "0,1,1,0,1\n"
    train, _, _ = load(write(tmp_path, f"{header}\n{row * 10}"), holdout="last")
    assert (train.strings[0].tolist(), train.labels[0]) == ([0, 1, 1, 0], True)


@pytest.mark.parametrize("row", ["0 1 1 1\n", "0\t1\t1\t1\n", "01 1 1\n"])
def test_a_label_that_could_be_a_symbol_needs_a_header(tmp_path, row):
    with pytest.raises(InputError, match=r"line 1: .* header such as 'string label'"):
        load(write(tmp_path, row * 10))


def test_no_held_out_string_is_a_training_string(tmp_path):
    numbers = np.random.default_rng(0).integers(256, size=2000).tolist()
    splits = load(write(tmp_path, "".join(f"{n:08b},{n.bit_count() % 2}\n" for n in numbers)))
    train, valid, test = ({bytes(string) for string in split.strings} for split in splits)
    assert not (train & valid or train & test or valid & test)
    assert all(12 < len(own) < 40 for own in (valid, test))


@pytest.mark.parametrize(
    ("header", "row", "options"),
    [
        ("bitstring,seq_len,label", "{string},{n},{label}", {}),
        ("string,parity,model_output", "{string},{label},1", {"label_field": "parity"}),
        ("a,b,c", "01,{string},{truth}", {"field": "b", "label_field": "C"}),
    ],
)
def test_columns_match_by_their_whole_name(tmp_path, header, row, options):
    saved = load(write(tmp_path, table(header, row), "a.csv"), **options)
    assert labelled.checksum(saved) == labelled.checksum(load(write(tmp_path, CLEAN)))


def test_json_lines_give_the_same_strings(tmp_path):
    lines = "".join(json.dumps({"bits": s, "label": bool(label)}) + "\n" for s, label in ROWS)
    saved = load(write(tmp_path, lines, "a.jsonl"), field="bits")
    assert labelled.checksum(saved) == labelled.checksum(load(write(tmp_path, CLEAN)))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("0110\t0\t0\n" * 10, "line 1: .* 3 columns.* header"),
        ("a,b,label\n" + "01,10,1\n" * 10, "cannot tell which of the columns a, b, label"),
        ("string,parity,model_output\n" + "01,1,0\n" * 10, r"data\.label_field"),
        ("string,n,label\n01,2,1\n01,2,1,0\n", "line 3: .* header has 3 columns"),
        ("string,n,label\n01,2,1\n01,2\n", "line 3: cannot read"),
        ("label,string\n1,01\n,1\n", "line 3: cannot read"),
        ("01,maybe\n" + CLEAN, "line 1: cannot read"),
    ],
    ids=range(7),
)
def test_columns_are_never_guessed(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        load(write(tmp_path, content))
