import threading

import jax
import numpy as np
import pytest

import softmax_lab
from softmax_lab.data import sources
from softmax_lab.data.corpus import Corpus
from softmax_lab.data.tokenizers import WordTokenizer
from softmax_lab.tasks.config import read_settings
from softmax_lab.training import feed
from softmax_lab.training.feed import Prefetcher
from softmax_lab.training.memory import size_in_bytes
from softmax_lab.training.plan import make_plan
from softmax_lab.training.run_folder import RunFolder
from tests import toy_task
from tests.toy_task import record, train

BATCH, CONTEXT, SEED = 4, 5, 3


def language_plan(folder, monkeypatch, tokens, model):
    words = WordTokenizer("words", ["<eos>", "<unk>", "a"])
    corpus = Corpus(
        words, np.ones(3, np.int64), tokens, tokens[:9], tokens[:9], known_checksum="any"
    )
    monkeypatch.setattr(sources, "load", lambda *_, **__: corpus)
    overrides = {"model": model, "head": "full", "batch_size": BATCH, "context": CONTEXT}
    config = softmax_lab.load_config("lm_quickstart", overrides | {"optimizer": "sgd"})
    return make_plan(read_settings(config, {"seed": SEED}), RunFolder(folder))


def batches(plan, steps):
    placement = plan.placement
    with Prefetcher(
        plan.trainer, placement.sharding(), placement.sharding(None, placement.batch_axes)
    ) as own:
        blocks = [own.at(step).block for step in steps]
    assert all(block.sharding.shard_shape(block.shape)[1] == 1 for block in blocks)
    return [np.asarray(block)[step % len(block)] for block, step in zip(blocks, steps, strict=True)]


def released_starts(model, size, step):
    """Where the first release, which held the tokens on the device, began a step's rows."""
    if model.startswith("lstm"):
        windows = -(-size // CONTEXT)
        return (np.arange(BATCH) * windows // BATCH + step) % windows * CONTEXT
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(SEED), 0), step + 1)
    return np.asarray(jax.random.randint(jax.random.split(key)[0], (BATCH,), 0, size))


@pytest.mark.parametrize(
    ("model", "history"), [("lstm(width=2, layers=1)", 0), ("feed_forward(width=2, order=4)", 2)]
)
def test_a_step_gets_the_batch_that_the_first_release_gave_it(
    tmp_path, monkeypatch, model, history
):
    size, steps = 1003, [0, 63, 64, 1000, 5, 2**31 - 2]
    plan = language_plan(tmp_path, monkeypatch, np.arange(size, dtype=np.int32), model)
    for step, batch in zip(steps, batches(plan, steps), strict=True):
        places = released_starts(model, size, step)[:, None] + np.arange(-history - 1, CONTEXT)
        np.testing.assert_array_equal(batch, places % size)


def test_a_corpus_of_five_billion_tokens_stays_in_its_file(tmp_path, monkeypatch):
    size = 5 * 10**9
    with (tmp_path / "tokens").open("wb") as file:  # Sparse, so it takes no room.
        file.truncate(4 * size)
    tokens = np.memmap(tmp_path / "tokens", np.int32, "r+")
    step, place = 2 * 10**8, 3 * size // 4 + 2 * 10**8 * CONTEXT
    tokens[place - 1 : place + CONTEXT] = [1, 2, 1, 2, 2, 1]
    plan = language_plan(tmp_path / "run", monkeypatch, tokens, "lstm(width=2, layers=1)")
    assert place > 2**32
    assert batches(plan, [step])[0].tolist() == [[0] * 6] * 3 + [[1, 2, 1, 2, 2, 1]]
    assert size_in_bytes(plan.step.jaxpr.in_avals) < 100_000


@pytest.mark.parametrize("steps_per_call", [1, 3])
def test_a_streamed_run_is_the_same_across_blocks_and_resumes(
    unbroken, tmp_path, monkeypatch, steps_per_call
):
    monkeypatch.setattr(feed, "MOST_STEPS", 5)
    for steps in (8, 12):
        train(tmp_path, streamed=True, steps=steps, steps_per_call=steps_per_call)
    found, expected = (
        [row["train/loss"] for row in record(run)[1] if "train/loss" in row]
        for run in (tmp_path, unbroken)
    )
    assert found == pytest.approx(expected, rel=1e-5)
    assert not any(thread.name.startswith("feed") for thread in threading.enumerate())


def test_the_next_block_is_read_before_it_is_asked_for(tmp_path):
    plan = make_plan(read_settings(toy_task.config(streamed=True)), RunFolder(tmp_path))
    task, was_read = plan.trainer.task, threading.Event()
    read = task.read

    def spy(drawn):
        if drawn[1].max() >= feed.MOST_STEPS:
            was_read.set()
        return read(drawn)

    object.__setattr__(task, "read", spy)
    with Prefetcher(plan.trainer, plan.placement.sharding(), plan.placement.sharding()) as own:
        own.at(0)
        assert was_read.wait(60)
