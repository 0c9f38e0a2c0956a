import bz2
import csv
import gzip
import io
import json
import lzma
import tracemalloc

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

from softmax_lab.data import passages, progress, sources, tables, token_file
from softmax_lab.data.corpus import encode
from softmax_lab.data.settings import DataSettings
from softmax_lab.errors import InputError

TEXTS = [f'Line {n}, "quoted"; café\n\n  红楼梦\tends {"x" * n}' for n in range(40)]
ROWS = [{"id": n, "text": text, "label": "a"} for n, text in enumerate(TEXTS)]
GAPS = [{"id": 0, "text": gap, "label": "a"} for gap in (None, "", " \n")]


def jsonl(rows=ROWS, **options):
    return "".join(json.dumps(row, **options) + "\n" for row in rows).encode()


def delimited(rows=ROWS, **options):
    writer = csv.DictWriter(buffer := io.StringIO(), list(rows[0]), lineterminator="\n", **options)
    writer.writeheader()
    writer.writerows(rows)
    return buffer.getvalue().encode()


def columnar(rows=ROWS, text_type=None, **options):
    table = pyarrow.Table.from_pylist(rows)
    if text_type:
        table = table.set_column(1, "text", table["text"].cast(text_type))
    parquet.write_table(table, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def load(path, content, **options):
    path.write_bytes(content)
    settings = {"source": str(path), "tokenizer": "bytes", "holdout": "last", **options}
    return sources.load(DataSettings(**settings))


def documents(ids):
    """What ids of the `bytes` tokeniser say, read without it."""
    *parts, rest = np.split(ids, np.flatnonzero(ids == 256) + 1)
    assert not len(rest)
    return [bytes(part[:-1].tolist()).decode() for part in parts]


BOM = b"\xef\xbb\xbf"
SAVED_AS = {
    "a.jsonl": jsonl(),
    "unescaped.ndjson": jsonl(ensure_ascii=False),
    "windows.JSONL": BOM + jsonl().replace(b"\n", b"\r\n\r\n").rstrip(),
    "joined.jsonl": BOM + jsonl(ROWS[:9]) + BOM + jsonl(ROWS[9:]),
    "gaps.jsonl": jsonl(GAPS + ROWS + GAPS),
    "c4.json.gz": gzip.compress(jsonl()),
    "a.jsonl.bz2": bz2.compress(jsonl()),
    "a.jsonl.zst": pyarrow.compress(jsonl(), "zstd", asbytes=True),
    "a.csv": delimited(),
    "joined.csv": delimited(ROWS[:9]) + delimited(ROWS[9:]),
    "spaced.csv": delimited(delimiter="|").replace(b"|", b", "),
    "a.tsv": delimited(delimiter="\t"),
    "excel.csv": BOM + b"sep=;\r\n" + delimited(delimiter=";").replace(b"\n", b"\r\n") + b";;\r\n",
    "titled.csv": b"Reviews,,\n,,\n" + delimited().replace(b"id,text", b"id, Text ", 1),
    "gaps.csv.xz": lzma.compress(delimited(GAPS + ROWS, quoting=csv.QUOTE_ALL)),
    "one column.csv": delimited([{"text": text} for text in TEXTS]),
    "a.parquet": columnar(),
    "gaps.parquet": columnar(GAPS + ROWS, row_group_size=7, compression="zstd"),
    "pandas.parquet.gzip": columnar(compression="gzip"),
    "a.parquet.gz": gzip.compress(columnar()),
    "large.parquet": columnar(text_type=pyarrow.large_string()),
    "binary.parquet": columnar(text_type=pyarrow.binary()),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_each_row_is_a_whole_document_of_one_split_however_it_was_saved(tmp_path, name):
    loaded = load(tmp_path / name, SAVED_AS[name])
    found = [documents(split) for split in (loaded.train, loaded.valid, loaded.test)]
    assert found == [TEXTS[:36], TEXTS[36:38], TEXTS[38:]]
    assert loaded.test_bytes == len("".join(TEXTS[38:]).encode())
    assert loaded.counts.tolist() == np.bincount(loaded.train, minlength=257).tolist()


@pytest.mark.parametrize(
    ("suffix", "write"), [("jsonl", jsonl), ("csv", delimited), ("pq", columnar)]
)
def test_the_field_chooses_the_column_and_a_missing_one_lists_the_others(tmp_path, suffix, write):
    path = tmp_path / f"a.{suffix}"
    assert documents(load(path, write()).test) == TEXTS[38:]
    assert documents(load(path, write(), field="label").test) == ["a", "a"]
    with pytest.raises(InputError, match=r"no column 'body'.*'id', 'text', 'label'"):
        load(path, write(), field="body")


BAD = {
    "cut.jsonl": (jsonl()[:-9], "line 40: not JSON"),
    "list.jsonl": (jsonl() + b"\n[1]\n", "line 42: not a JSON object"),
    "deep.jsonl": (jsonl() + b"[" * 10**5, "line 41: not JSON"),
    "key.jsonl": (jsonl([*ROWS, {"body": "a"}]), "line 41 has no column 'text'.*'body'"),
    "chat.jsonl": (jsonl([{"text": ["a"]}]), r"line 1: 'text' holds \['a'\]"),
    "half.jsonl": (jsonl([*ROWS, {"text": "\ud83d"}]), "line 41.*surrogate"),
    "latin.jsonl": (jsonl() + b'{"text": "caf\xe9"}', r"line 41.*data\.encoding"),
    "array.json": (json.dumps(ROWS).encode(), "line 1: not a JSON object.*jq"),
    "comma.csv": (b'id,text\n1,"a\nb"\n2,c, d\n', "line 4: the header has 2 cells"),
    "break.csv": (b"text,id\na\nb,1\n", "line 2: the header has 2 cells"),
    "quote.csv": (b'id,text\n1,a\n2,"b\n3,c\n', "line 3: a quote is amiss"),
    "type.csv": (b"id,type,body\n1,text,a\n2,text,b\n", "columns are: 'id', 'type', 'body'"),
    "twice.csv": (b"text,text\na,b\n", "2 columns named 'text'"),
    "header.csv": (b"id,text\n", "is empty"),
    "nothing.csv": (b"", "is empty"),
    "nulls.parquet": (columnar(GAPS), "is empty"),
    "numbers.parquet": (columnar([{"text": 7}]), "row 1: 'text' holds 7"),
    "cut.parquet": (columnar()[:-20], "Cannot read .* as Parquet"),
    "page.parquet": (b"Not found", "Cannot read .* as Parquet"),
    "cut.jsonl.gz": (gzip.compress(jsonl())[:-20], "Cannot read"),
    "cut.jsonl.zst": (SAVED_AS["a.jsonl.zst"][:-20], "Cannot read"),
    "inches.tsv": (b'id\ttext\n1\t"Big\n2\ta\n3\tit is 12"\n', "line 2: .* a row of its own"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_table_is_refused_with_the_place_and_the_cause(tmp_path, name):
    with pytest.raises(InputError, match=BAD[name][1]) as error:
        load(tmp_path / name, BAD[name][0])
    assert name in str(error.value)


def test_a_shard_with_a_long_first_line_is_read(tmp_path):
    (tmp_path / "long.json.gz").write_bytes(gzip.compress(jsonl([{"text": "a" * 70_000}] * 2)))
    (tmp_path / "short.json.gz").write_bytes(gzip.compress(jsonl()))
    loaded = sources.load(DataSettings(source=str(tmp_path), tokenizer="bytes", holdout="last"))
    assert documents(loaded.train)[:3] == ["a" * 70_000] * 2 + TEXTS[:1]


def test_a_field_without_a_table_is_refused(tmp_path):
    with pytest.raises(InputError, match="holds no table"):
        load(tmp_path / "a.txt", b"a b " * 99, field="body")


def test_a_cell_may_be_long_but_not_past_the_limit(tmp_path, monkeypatch):
    rows = [{"text": "a, b " * 30_000}] * 3  # Past the csv module's own limit.
    assert documents(load(tmp_path / "a.csv", delimited(rows)).test) == [rows[0]["text"]]
    monkeypatch.setattr(tables, "MAX_RECORD", 1000)
    with pytest.raises(InputError, match="line 1: over 998 characters"):
        load(tmp_path / "a.jsonl", jsonl(rows))


@pytest.mark.parametrize(
    ("tokenizer", "text", "ending"),
    [
        ("whitespace", "a\r\n\nb\n\n\n", ["a", "<eos>", "<eos>", "b", "<eos>"]),
        ("words", "A b <eos>", ["a", "b", "<eos>"]),
        ("bytes", "a<|endoftext|>", ["a", "<|endoftext|>"]),
        ("bytes", "a\r\n", ["a", "č", "Ċ", "<|endoftext|>"]),
    ],
)
def test_a_document_ends_in_exactly_one_end_of_text(tmp_path, tokenizer, text, ending):
    loaded = load(tmp_path / "a.jsonl", jsonl([{"text": text}] * 3), tokenizer=tokenizer)
    assert [loaded.tokenizer.words[index] for index in loaded.test] == ending


def test_a_table_is_scored_whole(tmp_path):
    tokenizer = load(tmp_path / "a.csv", delimited()).tokenizer
    ids, size = encode(sources.reader_of_file(tmp_path / "a.csv", DataSettings()), tokenizer)
    assert (documents(ids), size) == (TEXTS, len("".join(TEXTS).encode()))


@pytest.mark.parametrize(
    ("suffix", "write"), [("jsonl", jsonl), ("csv", delimited), ("pq", columnar)]
)
def test_memory_does_not_grow_with_the_table(tmp_path, monkeypatch, suffix, write):
    monkeypatch.setattr(passages, "BATCH_SIZE", 10)
    monkeypatch.setattr(token_file, "CHUNK", 1000)
    monkeypatch.setattr(token_file, "IN_MEMORY", 1000)
    peaks = []
    for copies in (1, 8, 64):  # The first only warms up.
        path = tmp_path / f"{copies}.{suffix}"
        path.write_bytes(write([{"text": "word " * 60}] * 40 * copies))
        tracemalloc.start()
        sources.load(DataSettings(source=str(path), tokenizer="bytes"))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 300 * 40 * 56 / 3


def test_a_terminal_gets_a_bar_that_reaches_the_end(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "WORTH_A_BAR", 0)
    load(tmp_path / "a.jsonl.gz", content := gzip.compress(jsonl()))
    shown = capsys.readouterr()
    assert "Tokenising" in shown.err
    assert f"{len(content)}/{len(content)} bytes" in shown.err
    assert not shown.out
