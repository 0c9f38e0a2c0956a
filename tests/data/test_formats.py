import gzip
import io
import json
import tarfile
import zipfile

import numpy as np
import pytest

from softmax_lab.data import labelled, parallel, sources
from softmax_lab.data.corpus import encode
from softmax_lab.data.settings import DataSettings
from softmax_lab.data.tokenizers import WordTokenizer
from softmax_lab.errors import InputError

PROSE = "The cat sat on the mat.\n" * 9
RECORDS = [{"id": number, "text": PROSE} for number in range(3)]
JSONL = "".join(json.dumps(record) + "\n" for record in RECORDS)
HTML = f"<!DOCTYPE html>\n<html><p>{PROSE}</p></html>"


def zipped(member):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(member, PROSE)
    return buffer.getvalue()


def tarred():
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("train.txt"))
    return buffer.getvalue()


def write(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return str(path)


NOT_PROSE = {
    "a.zip": (zipped("a.txt"), "unpack it"),
    "a.docx": (zipped("[Content_Types].xml"), "save its text"),
    "a.tar.gz": (gzip.compress(tarred()), "unpack it"),
    "gzip.txt": (gzip.compress(PROSE.encode()), "unpack it"),
    "noise": (np.random.default_rng(0).bytes(5000), "does not decode"),
    "pdf.txt": ("%PDF-1.4\n" + PROSE, "PDF"),
    "rtf.txt": ("{\\rtf1\\ansi " + PROSE + "}", "RTF"),
    "lfs.txt": ("version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
    "lfs.parquet": ("version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
    "a.json": (json.dumps(RECORDS, indent=1), "jq -c"),
    "rows.txt": (JSONL, r"data\.format=jsonl"),
    "table.txt": (f"id,text\n1,{PROSE}", r"data\.format=csv"),
    "page": (HTML, "HTML"),
    "a.fodt": (f'<?xml version="1.0"?>\n<p>{PROSE}</p>', "XML"),
}


@pytest.mark.parametrize("name", NOT_PROSE)
def test_another_format_is_refused_with_a_remedy(tmp_path, name):
    content, message = NOT_PROSE[name]
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        sources.load(DataSettings(source=write(tmp_path / name, content)))


def test_every_reader_refuses_another_format(tmp_path):
    for name in ("train", "valid", "test"):
        write(tmp_path / f"{name}.de", PROSE)
        path = write(tmp_path / f"{name}.en", HTML)
    known = WordTokenizer("words", ["<unk>", "<eos>"])
    for read in (
        lambda: parallel.load(parallel.ParallelSettings(source=str(tmp_path))),
        lambda: labelled.load(labelled.LabelledSettings(source=path), 50),
        lambda: encode(sources.reader_of_file(tmp_path / "test.en", DataSettings()), known),
    ):
        with pytest.raises(InputError, match="HTML"):
            read()


@pytest.mark.parametrize(("kind", "has_braces"), [("text", True), ("jsonl", False)])
def test_the_format_key_overrules_the_suffix(tmp_path, kind, has_braces):
    loaded = sources.load(DataSettings(source=write(tmp_path / "a.txt", JSONL), format=kind))
    assert ("{" in loaded.vocabulary.words) == has_braces


@pytest.mark.parametrize(
    "opening",
    [
        "PK is a film",
        "{Aside} he",
        '["Hamlet"] is',
        "[1] A note",
        "<unk> a",
        "BZh",
        "text, and",
        "%",
    ],
)
def test_prose_that_opens_like_another_format_is_read(tmp_path, opening):
    loaded = sources.load(DataSettings(source=write(tmp_path / "a", f"{opening}\n{PROSE}")))
    assert "cat" in loaded.vocabulary.words


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "gbk"])
def test_text_in_another_encoding_is_not_called_binary(tmp_path, encoding):
    source = write(tmp_path / "a.txt", ("红楼梦，是一部小说。\n" * 99).encode(encoding))
    with pytest.raises(InputError, match=r"data\.encoding"):
        sources.load(DataSettings(source=source))
    assert "楼" in sources.load(DataSettings(source=source, encoding=encoding)).vocabulary.words
