import collections
import itertools
import json

import numpy as np
import pytest

from softmax_lab.data import cache, passages, sources, tokenizers
from softmax_lab.data.corpus import encode
from softmax_lab.data.settings import DataSettings
from softmax_lab.data.tokenizers import SubwordTokenizer, byte_pairs
from softmax_lab.errors import InputError

PROSE = "The cat's on the mat,  and 12 cats sat.\n\n\t红楼梦，是一部小说。 Café 🙂\n" * 30
AWKWARD = [
    *" \t\n\r\0\x85\xa0\u2028\ufeffaAé\u0301红🙂_1'Ġ",
    "the",
    "<|endoftext|>",
    "<unk>",
    "<eos>",
]


def load(path, text=PROSE, **options):
    path.write_text(text, "utf-8")
    return sources.load(DataSettings(source=str(path), **options))


def slow_merges(words):
    """Counts every pair afresh for each merge, as in figure 1 of Sennrich et al."""
    spellings = [bytes([byte]) for byte in range(256)]
    rows = [(list(word), count) for word, count in words.items()]
    while True:
        counts = collections.Counter()
        for row, count in rows:
            for pair in itertools.pairwise(row):
                counts[pair] += count
        if not counts:
            return
        left, right = min(counts, key=lambda pair: (-counts[pair], pair))
        yield spellings[left], spellings[right]
        for row, _ in rows:
            for place in range(len(row)):
                if row[place : place + 2] == [left, right]:
                    row[place : place + 2] = [len(spellings)]
        spellings.append(spellings[left] + spellings[right])


@pytest.mark.parametrize("seed", range(20))
def test_the_merges_are_those_of_the_plain_algorithm(seed):
    rng = np.random.default_rng(seed)
    spell = lambda: bytes(rng.integers(97, 99 + seed % 3, rng.integers(1, 12)).tolist())  # noqa: E731
    words = {spell(): int(rng.integers(1, 6)) for _ in range(25)}
    assert list(byte_pairs.learn_merges(words)) == list(slow_merges(words))


@pytest.mark.parametrize("name", ["bytes", "bpe(vocab_size=300)"])
def test_no_text_is_lost_even_after_a_run_has_stored_the_tokeniser(tmp_path, name):
    loaded = load(tmp_path / "a.txt", tokenizer=name)
    splits = np.concatenate([loaded.train, loaded.valid, loaded.test])
    assert loaded.tokenizer.decode(splits) == PROSE
    stored = json.loads(json.dumps(loaded.tokenizer.assets(loaded.counts), sort_keys=True))
    restored, rng = tokenizers.restore(stored, name), np.random.default_rng(0)
    assert restored.digest == loaded.tokenizer.digest
    for _ in range(200):
        text = "".join(AWKWARD[i] for i in rng.integers(len(AWKWARD), size=rng.integers(12)))
        assert restored.decode(loaded.tokenizer.encode(text)) == text


def test_the_ids_of_bytes_are_the_bytes():
    text = "".join(map(chr, [*range(0x900), 0xFFFD, 0x1F642]))
    assert byte_pairs.plain_bytes().encode(text).tolist() == list(text.encode())


def test_bpe_learns_from_the_training_split_alone(tmp_path, capsys):
    text = "low lower " * 90 + "zq" * 50
    loaded = load(tmp_path / "a.txt", text, tokenizer="bpe(vocab_size=260)")
    assert loaded.tokenizer.words[256:] == ["lo", "low", "Ġlow", "<|endoftext|>"]
    loaded = load(tmp_path / "a.txt", text, tokenizer="bpe")
    assert (len(loaded.tokenizer), len(loaded.test)) == (262, 50)
    assert "only 262 of bpe's 8,192" in capsys.readouterr().err


def test_bpe_keeps_the_commonest_words_when_there_are_too_many(monkeypatch):
    monkeypatch.setattr(byte_pairs, "MAX_COUNTED_WORDS", 10)
    monkeypatch.setattr(byte_pairs, "MAX_TRAINING_BYTES", 6)
    assert byte_pairs.count_words(f" the {n}" for n in range(100, 200)) == {b" the": 100}


@pytest.mark.parametrize(
    "damage", [None, lambda b: b[:-9], lambda b: b.replace(b'"a t"', b'"t a"')]
)
def test_a_tokeniser_is_learnt_once_unless_its_copy_is_damaged(tmp_path, monkeypatch, damage):
    first = load(tmp_path / "a.txt", tokenizer="bpe(vocab_size=300)")
    if damage:
        (entry,) = (cache.folder() / "tokenizers").glob("?" * 64)
        content = entry.read_bytes()
        assert damage(content) != content
        entry.write_bytes(damage(content))
    else:
        monkeypatch.delattr(byte_pairs, "learn_merges")
        monkeypatch.delattr(cache, "prepare")
    second = load(tmp_path / "b.txt", tokenizer="bpe( vocab_size=3e2 )")
    assert (second.tokenizer.digest, second.checksum()) == (
        first.tokenizer.digest,
        first.checksum(),
    )
    assert second.test_bytes == first.test_bytes


def sentencepiece_like():
    """Like Llama 2's: it adds a space before each text, and a line break is a token."""
    letters = sorted({*PROSE.replace(" ", "▁")})
    words = ["<unk>", "</s>", *letters, "▁c", "at", "▁cat", "▁▁"]
    space = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    return {
        "version": "1.0",
        "added_tokens": [],
        "truncation": {"max_length": 5, "stride": 0, "strategy": "LongestFirst"},
        "normalizer": {
            "type": "Sequence",
            "normalizers": [{"type": "Prepend", "prepend": "▁"}, space],
        },
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {
            "type": "BPE",
            "unk_token": "<unk>",
            "vocab": {word: index for index, word in enumerate(words)},
            "merges": ["▁ c", "a t", "▁c at", "▁ ▁"],
        },
    }


@pytest.mark.parametrize("length", [17, 23, 40])
@pytest.mark.parametrize("kind", ["byte level", "sentencepiece"])
def test_a_long_text_gets_the_ids_that_it_would_get_whole(tmp_path, monkeypatch, kind, length):
    monkeypatch.setattr(passages, "PASSAGE_LENGTH", length)
    monkeypatch.setattr(passages, "BATCH_SIZE", 3)
    tokenizer = SubwordTokenizer(sentencepiece_like())
    if kind == "byte level":
        tokenizer = byte_pairs.bpe(lambda: [PROSE], vocab_size=300)
    (tmp_path / "a.txt").write_bytes(PROSE.replace("\n", "\r\n").encode("utf-8-sig"))
    ids, size = encode(sources.reader_of_file(tmp_path / "a.txt", DataSettings()), tokenizer)
    assert (ids.tolist(), size) == (tokenizer.encode(PROSE).tolist(), len(PROSE.encode()))


def test_a_tokenizer_json_keeps_its_ids_and_an_edit_invalidates_the_cache(tmp_path):
    (path := tmp_path / "tokenizer.json").write_text(json.dumps(document := sentencepiece_like()))
    for _ in ("prepared", "cached"):
        loaded = load(tmp_path / "a.txt", " cat\n" * 40, tokenizer=str(path))
        assert loaded.tokenizer.words == list(document["model"]["vocab"])
        spelt = [loaded.tokenizer.words[index] for index in loaded.test]
        assert spelt == ["▁", "▁cat", "\n", "▁cat", "\n"]
    document["model"]["merges"].remove("▁c at")
    path.write_text(json.dumps(document))
    assert len(load(tmp_path / "a.txt", " cat\n" * 40, tokenizer=f"{tmp_path}/").test) == 7


def test_a_tokenizer_json_without_an_end_of_text_is_given_one(tmp_path):
    model = {"type": "WordLevel", "vocab": {"?": 0, "cat": 1}, "unk_token": "?"}
    document = {"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    (path := tmp_path / "t.json").write_text(json.dumps(document))
    loaded = load(
        tmp_path / "a.jsonl", '{"text": "cat dog"}\n' * 3, tokenizer=str(path), holdout="last"
    )
    assert (loaded.test.tolist(), loaded.tokenizer.unknown) == ([1, 0, 2], 0)
    restored = tokenizers.restore(loaded.tokenizer.assets(loaded.counts), str(path))
    assert restored.digest == loaded.tokenizer.digest


@pytest.mark.parametrize(
    ("tokenizer", "line", "survives"),
    [
        ("bytes", " Any  text é\n", True),
        ("bpe(vocab_size=260)", " Any  text é\n", True),
        ("characters", "Some text é\n", True),
        ("characters", "Some  text\n", False),
        ("whitespace", "Some text é\n", True),
        ("words", "Some text\n", False),
        ("file", "cat é\n", True),
        ("file", "cat ü\n", False),
    ],
)
def test_the_test_text_has_a_length_only_if_it_survives(tmp_path, tokenizer, line, survives):
    if tokenizer == "file":
        (tmp_path / "t.json").write_text(json.dumps(sentencepiece_like()))
        tokenizer = str(tmp_path / "t.json")
    rows = f"{json.dumps({'text': line})}\n" * 3
    table = load(tmp_path / "a.jsonl", rows, tokenizer=tokenizer, holdout="last")
    one_text = load(tmp_path / "a.txt", line * 20, tokenizer=tokenizer)
    for split in ("train", "valid", "test"):
        (tmp_path / f"{split}.txt").write_text(line, "utf-8")
    folder = sources.load(DataSettings(source=str(tmp_path), tokenizer=tokenizer))
    sizes = table.test_bytes, one_text.test_bytes, folder.test_bytes
    assert sizes == (len(line.encode()) if survives else None,) * 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokenizer": "byte"}, r"Did you mean 'bytes'.*path of a tokenizer\.json"),
        ({"tokenizer": "bpe(size=9)"}, "vocab_size"),
        ({"tokenizer": "bpe(vocab_size=100)"}, "from 257"),
        ({"tokenizer": "bpe(vocab_size=1e9)"}, "to 1,000,000"),
        ({"tokenizer": "words(a=1)"}, "Unknown data.tokenizer"),
        ({"tokenizer": "gone/tokenizer.json"}, "Cannot read the tokeniser"),
        ({"tokenizer": "bpe", "max_vocab": 500}, "sets its own vocabulary"),
    ],
)
def test_an_impossible_tokeniser_is_refused(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path / "a.txt", **options)


def test_bpe_joins_a_letter_to_its_combining_marks():
    tokenizer = byte_pairs.bpe(lambda: [" किताबें" * 1000], vocab_size=300)
    assert len(tokenizer.encode(" किताबें किताबें")) == 2
