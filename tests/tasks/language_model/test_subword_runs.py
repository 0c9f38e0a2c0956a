import json
import math

import jax
import numpy as np
import pytest

import softmax_lab
from softmax_lab import heads
from softmax_lab.data.settings import DataSettings
from softmax_lab.data.tokenizers import byte_pairs
from softmax_lab.heads.registry import HEADS
from softmax_lab.tasks.language_model import LanguageModel, LanguageModelSettings, build
from softmax_lab.tasks.task import History, SavedRun
from softmax_lab.training.resuming import open_run

TEXTS = [f"Café {n % 7} is  open.\n\tCome in!" for n in range(40)]
TINY = {"model": "lstm(width=6, layers=1)", "head": "full", "batch_size": 2, "context": 4}


def table(path, texts=TEXTS):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return str(path)


def test_a_run_reports_bits_per_byte_and_outlives_its_tokeniser_file(tmp_path):
    tokenizer = byte_pairs.bpe(lambda: TEXTS, vocab_size=270)
    (file := tmp_path / "mine.json").write_text(json.dumps(tokenizer.document))
    data = {"data.source": table(tmp_path / "a.jsonl"), "data.tokenizer": str(file)}

    def train(steps):
        overrides = TINY | data | {"steps": steps, "devices": 1}
        return softmax_lab.train(
            softmax_lab.load_config("language_model", overrides), tmp_path / "run"
        )

    train(1)
    file.unlink()
    metrics = train(2)["metrics"]
    tokens = sum(len(tokenizer.encode(text)) + 1 for text in TEXTS[38:])
    bits = tokens * math.log2(metrics["test/perplexity"])
    assert metrics["test/tokens"] == tokens
    assert metrics["test/bits_per_byte"] == pytest.approx(bits / len("".join(TEXTS[38:]).encode()))
    model = LanguageModel.from_run(open_run(tmp_path / "run"))
    scored = model.evaluate_text(table(tmp_path / "b.jsonl", TEXTS[38:]))
    assert scored["text/bits_per_byte"] == pytest.approx(metrics["test/bits_per_byte"])


def test_a_run_that_starts_from_another_keeps_its_bpe_on_other_text(tmp_path):
    def make(name, texts, earlier=None, **options):
        data = DataSettings(source=table(tmp_path / name, texts), tokenizer="bpe(vocab_size=262)")
        settings = LanguageModelSettings(**TINY, data=data, **options)
        return settings, build(settings, History(None, lambda _: earlier))

    settings, first = make("a.jsonl", TEXTS)
    shapes = jax.eval_shape(first.init, jax.random.key(0))
    params = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    saved = SavedRun(settings, params, first.facts, first.assets, jax.device_get(first.tables))
    other = ["Quite different words"] * 9
    assert make("b.jsonl", other)[1].assets["tokenizer"] != first.assets["tokenizer"]
    _, second = make("b.jsonl", other, saved, init_from="first")
    assert second.assets["tokenizer"] == first.assets["tokenizer"]


@pytest.mark.parametrize("name", HEADS.names())
def test_every_head_takes_a_vocabulary_in_no_order_and_mostly_unseen(name):
    tokenizer = byte_pairs.plain_bytes()
    counts = np.bincount(tokenizer.encode("".join(TEXTS)), minlength=257)
    head = heads.make(name, counts=counts, dim=16, words=tokenizer.words)
    assert head.vocab_size == 257
    assert all(np.isfinite(table).all() for table in jax.tree.leaves(head))
