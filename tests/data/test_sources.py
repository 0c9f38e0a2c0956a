import bz2
import collections
import dataclasses
import gzip
import hashlib
import lzma
import os
import tracemalloc
import unicodedata

import numpy as np
import pytest

from softmax_lab.data import cache, documents, layout, token_file, vocabulary, word_ids
from softmax_lab.data.settings import DataSettings
from softmax_lab.data.sources import load
from softmax_lab.errors import InputError

CLEAN = "Le café, s'il vous plaît.\n红楼梦 and <unk> too\nthe end of the line\n" * 10


def from_bytes(path, content, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return load(DataSettings(source=str(path), **options))


def from_folder(folder, texts, **options):
    for name, text in zip(("train.txt", "valid.txt", "test.txt"), texts, strict=True):
        (folder / name).write_text(text)
    return load(DataSettings(source=str(folder), **options))


def spelt(loaded, split):
    return " ".join(loaded.vocabulary.words[index] for index in split)


SAVED_AS = {
    "bom.txt": CLEAN.encode("utf-8-sig"),
    "crlf.txt": CLEAN.replace("\n", "\r\n").encode(),
    "cr.txt": CLEAN.replace("\n", "\r").encode(),
    "no final newline.txt": CLEAN[:-1].encode(),
    "trailing spaces.txt": (CLEAN.replace("\n", " \t\n") + "  ").encode(),
    "tabs.txt": CLEAN.replace(" ", "\t").encode(),
    "no-break.txt": CLEAN.replace(" ", "\xa0").encode(),
    "我的 文件/ideographic.txt": CLEAN.replace(" ", "\u3000").encode(),
    "separators.txt": CLEAN.replace(" the ", "\u2028the\x0c").encode(),
    "decomposed.txt": unicodedata.normalize("NFD", CLEAN).encode(),
    "a.txt.GZ": gzip.compress(CLEAN.encode()),
    "a.bz2": bz2.compress(CLEAN.encode()),
    "a.xz": lzma.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("tokenizer", ["words", "whitespace", "characters"])
@pytest.mark.parametrize("name", SAVED_AS)
def test_how_a_file_was_saved_changes_nothing(tmp_path, name, tokenizer):
    clean = from_bytes(tmp_path / "clean.txt", CLEAN.encode(), tokenizer=tokenizer)
    other = from_bytes(tmp_path / name, SAVED_AS[name], tokenizer=tokenizer)
    assert other.checksum() == clean.checksum()


def test_extra_blank_lines_change_no_words(tmp_path):
    spaced = from_bytes(tmp_path / "a.txt", ("\n" + CLEAN.replace("\n", "\n \n\n")).encode())
    assert spaced.checksum() == from_bytes(tmp_path / "b.txt", CLEAN.encode()).checksum()


def test_one_file_is_split_in_order_and_only_train_gives_words(tmp_path):
    words = [f"w{index}" for index in range(99)]
    loaded = from_bytes(tmp_path / "a.txt", " ".join(words).encode())
    assert spelt(loaded, loaded.train) == " ".join(words[:90])
    assert spelt(loaded, loaded.valid) == "<unk> <unk> <unk> <unk> <unk>"
    assert spelt(loaded, loaded.test) == "<unk> <unk> <unk> <unk> <eos>"
    assert len(loaded.vocabulary) == 92


@pytest.mark.parametrize("seed", range(12))
def test_the_vocabulary_matches_a_plain_count(tmp_path, seed):
    rng = np.random.default_rng(seed)
    min_count, max_vocab = int(rng.integers(1, 4)), int(rng.choice([0, 3, 12, 1000]))
    words = [f"w{number}" if number != 3 else "<unk>" for number in rng.zipf(1.3, 400)]
    loaded = from_folder(
        tmp_path, [" ".join(words), "w1 new", "w1"], min_count=min_count, max_vocab=max_vocab
    )
    ranked = collections.Counter(word for word in words if word != "<unk>").most_common()
    kept = [word for word, count in ranked if count >= min_count][: (max_vocab or 9999) - 2]
    expected = [word if word in kept else "<unk>" for word in words] + ["<eos>"]
    assert spelt(loaded, loaded.train).split() == expected
    assert set(loaded.vocabulary.words) == {*kept, "<unk>", "<eos>"}
    counts = [expected.count(word) for word in loaded.vocabulary.words]
    assert loaded.vocabulary.counts.tolist() == counts == sorted(counts, reverse=True)


def test_a_folder_gives_its_own_splits(tmp_path):
    loaded = from_folder(tmp_path, ["a b c", "b", "c"])
    splits = [spelt(loaded, split) for split in (loaded.train, loaded.valid, loaded.test)]
    assert splits == ["a b c <eos>", "b <eos>", "c <eos>"]
    with pytest.raises(InputError, match=r"valid\.txt is empty"):
        from_folder(tmp_path, ["a", " \n\n", "a"], tokenizer="whitespace")


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"", {}, "is empty"),
        (b"a b c", {}, "too small"),
        (CLEAN.encode(), {"min_count": 99}, r"data\.min_count=99"),
        (CLEAN.encode(), {"max_vocab": 2}, r"data\.max_vocab"),
    ],
)
def test_an_unusable_file_is_refused(tmp_path, content, options, message):
    with pytest.raises(InputError, match=message):
        from_bytes(tmp_path / "a.txt", content, **options)


def test_a_missing_source_suggests_a_name():
    with pytest.raises(InputError, match=r"no file or folder.*Did you mean 'sotu'"):
        load(DataSettings(source="sotuu"))


def test_too_many_words_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(vocabulary, "MAX_SIZE", 10)
    with pytest.raises(InputError, match="at most 10 distinct words"):
        from_bytes(tmp_path / "a.txt", CLEAN.encode())


def test_a_second_load_reads_no_text(tmp_path, monkeypatch):
    first = from_bytes(tmp_path / "a.txt", CLEAN.encode())
    monkeypatch.delattr(cache, "prepare")
    second = from_bytes(tmp_path / "moved.txt", CLEAN.encode())
    assert second.checksum() == first.checksum()
    assert second.vocabulary.counts.tolist() == first.vocabulary.counts.tolist()


def test_an_edit_or_an_option_invalidates_the_cache(tmp_path):
    path = tmp_path / "a.txt"
    first, times = from_bytes(path, CLEAN.encode()), path.stat()
    assert from_bytes(path, CLEAN.encode(), max_vocab=5).checksum() != first.checksum()
    path.write_bytes(CLEAN.replace("end", "top").encode())
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert load(DataSettings(source=str(path))).checksum() != first.checksum()


@pytest.mark.parametrize("part", ["npz", "tokens"])
@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-50], lambda b: b.replace(b"\x05\0", b"\x06\0")]
)
def test_a_damaged_cache_is_rebuilt(tmp_path, cache_folder, part, damage):
    first = from_bytes(tmp_path / "a.txt", CLEAN.encode())
    (entry,) = cache_folder.rglob(f"*.{part}")
    entry.write_bytes(damage(entry.read_bytes()))
    second = from_bytes(tmp_path / "a.txt", CLEAN.encode())
    assert dataclasses.replace(second, known_checksum="").checksum() == first.checksum()


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path, cache_folder):
    cache_folder.write_text("a file, not a folder")
    assert "café" in from_bytes(tmp_path / "a.txt", CLEAN.encode()).vocabulary.words


def test_preparing_and_loading_hold_neither_a_long_line_nor_its_tokens(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "PIECE_LENGTH", 1000)
    monkeypatch.setattr(token_file, "CHUNK", 1000)
    monkeypatch.setattr(token_file, "IN_MEMORY", 1000)
    monkeypatch.setattr(cache, "sha256", lambda path: "")  # hashlib's own buffer is 256 kB.
    (tmp_path / "a.txt").write_text("a b c " * 30_000)
    for _ in ("prepared", "cached"):
        tracemalloc.start()
        reader = documents.Reader(layout.SplitFiles([[tmp_path / "a.txt"], [], []]), DataSettings())
        loaded = cache.prepared(reader, "whitespace")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert len(loaded.train) + len(loaded.valid) + len(loaded.test) == 90_001
        assert spelt(loaded, loaded.test[-4:]) == "a b c <eos>"
        assert peak < 4 * 90_001 / 3


def test_the_bundled_corpus_has_its_documented_size(monkeypatch):
    monkeypatch.undo()  # Other tests share it, through the cache of the whole run.
    loaded = load(DataSettings())
    assert (len(loaded.vocabulary), len(loaded.train)) == (20_700, 1_046_244)


def test_zipf_has_exactly_the_size_asked_for_and_follows_the_law():
    loaded = load(DataSettings(source="zipf(vocab_size=5e4)"))
    assert (len(loaded.vocabulary), len(loaded.valid), len(loaded.test)) == (50_000, 2048, 2048)
    assert len(set(loaded.vocabulary.words)) == 50_000
    law = 1 / np.arange(1, 50_001)
    seen = np.bincount(loaded.train, minlength=50_000) / len(loaded.train)
    np.testing.assert_allclose(seen[:10], law[:10] / law.sum(), rtol=0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source": "zipf(vocab_size=1e10)"}, "vocab_size must be from 2"),
        ({"source": "zipf", "max_vocab": 5}, "reads no text"),
    ],
)
def test_impossible_synthetic_text_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        load(DataSettings(**options))


def test_the_cache_keeps_a_token_that_holds_a_newline(tmp_path, monkeypatch):
    monkeypatch.setattr(word_ids, "tokenize", lambda *_, **__: [["a\nb", "\n", "c"] * 9])
    first, second = (from_bytes(tmp_path / "a.txt", b"any") for _ in range(2))
    assert second.vocabulary.words == first.vocabulary.words
    assert spelt(second, second.train[:3]) == "a\nb \n c"


def test_a_large_file_is_hashed_again_only_once_it_is_touched(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_SLOW_TO_HASH", 0)
    monkeypatch.setattr(cache, "_CLOCK_TICK", -1)
    (path := tmp_path / "a.txt").write_bytes(b"one")
    first, times = cache.sha256(path), path.stat()
    with monkeypatch.context() as patch:
        patch.delattr(hashlib, "file_digest")
        assert cache.sha256(path) == first
    while path.stat().st_ctime_ns == times.st_ctime_ns:
        path.write_bytes(b"two")
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert cache.sha256(path) == hashlib.sha256(b"two").hexdigest()


def test_tokens_past_32_bits_are_mapped_and_not_read(tmp_path):
    with (tmp_path / "tokens").open("w+b") as file:
        file.truncate(4 * 2**32)  # A hole, which takes no disk.
        token_file.append(file, [7, 8])
        tokens = token_file.as_array(file)
        assert next(token_file.chunks(file, 2**32 - 1, 2**32 + 2)).tolist() == [0, 7, 8]
    assert (len(tokens), tokens[-3:].tolist()) == (2**32 + 2, [0, 7, 8])


def test_the_size_of_a_chunk_changes_no_token(tmp_path, monkeypatch):
    whole = from_bytes(tmp_path / "a.txt", CLEAN.encode(), min_count=10)
    monkeypatch.setattr(token_file, "CHUNK", 7)
    monkeypatch.setenv("SOFTMAX_LAB_CACHE", str(tmp_path / "another cache"))
    chunked = load(DataSettings(source=str(tmp_path / "a.txt"), min_count=10))
    assert dataclasses.replace(chunked, known_checksum="").checksum() == whole.checksum()
    assert chunked.checksum() == whole.checksum()
