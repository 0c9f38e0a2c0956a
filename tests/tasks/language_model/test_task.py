import json

import jax
import numpy as np
import pytest

import softmax_lab
from softmax_lab import optim
from softmax_lab.data.settings import DataSettings
from softmax_lab.errors import InputError
from softmax_lab.heads.registry import HEADS
from softmax_lab.tasks.language_model import LanguageModel, LanguageModelSettings, build
from softmax_lab.tasks.settings import AttentionSettings
from softmax_lab.tasks.stored_head import is_same
from softmax_lab.tasks.task import History, SavedRun
from softmax_lab.training.resuming import open_run

KEY = jax.random.key(0)
TINY = {"model": "lstm(width=6, layers=1)", "head": "full", "batch_size": 2, "context": 4}


def make(source=None, vocab_size=11, **options):
    data = DataSettings(source=f"zipf(vocab_size={vocab_size})")
    settings = LanguageModelSettings(**{**TINY, "data": data, **options})
    return settings, build(settings, History(None, lambda _: source))


def random_params(task):
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(task.init, KEY)
    return jax.tree.map(lambda leaf: np.float32(0.5 * rng.standard_normal(leaf.shape)), shapes)


def saved(**options):
    """A run with random parameters, as it comes back from disk."""
    settings, task = make(**options)
    assets = json.loads(json.dumps(task.assets))
    return SavedRun(settings, random_params(task), task.facts, assets, jax.device_get(task.tables))


def step(task):
    batch = task.read(jax.device_get(jax.jit(task.batch)((), KEY, 3)))
    return lambda constants, params: task.loss_and_grad(constants, params, task.carry(), batch, KEY)


def assert_trees_equal(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


@pytest.mark.parametrize(
    "options",
    [
        {"tie_embeddings": True},
        {"tie_embeddings": True, "head": "sampled(num_samples=5)", "table_shards": 4},
        {"model": "feed_forward(order=3, width=6, dropout=0.2)"},
    ],
)
def test_the_hand_chained_gradient_is_the_slope_of_the_loss(options):
    _, task = make(**options)
    run, params = jax.jit(step(task)), random_params(task)
    grads = optim.to_dense(run(task.constants, params)[1])
    for part in params:
        rng = np.random.default_rng(1)
        direction = jax.tree.map(lambda x, rng=rng: rng.standard_normal(x.shape), params[part])
        losses = []
        for size in (3e-3, -3e-3):
            moved = jax.tree.map(
                lambda p, d, s=size: np.float32(p + s * d), params[part], direction
            )
            losses.append(float(run(task.constants, params | {part: moved})[0]))
        slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, grads[part], direction)))
        assert slope == pytest.approx((losses[0] - losses[1]) / 6e-3, abs=3e-4, rel=5e-3)


@pytest.mark.parametrize("tied", [False, True])
def test_a_sampled_steps_memory_does_not_grow_with_the_vocabulary(tied):
    def temporary_bytes(vocab_size):
        _, task = make(vocab_size=vocab_size, head="sampled(num_samples=8)", tie_embeddings=tied)
        optimizer = optim.lazy_adam(0.1)

        loss_and_grad = step(task)

        def update(constants, params, state):
            updates, state = optimizer.update(loss_and_grad(constants, params)[1], state)
            return optim.apply_updates(params, updates), state

        params = jax.eval_shape(task.init, KEY)
        lowered = jax.jit(update, donate_argnums=(1, 2)).lower(
            task.constants, params, jax.eval_shape(optimizer.init, params)
        )
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(100_000) < 100_000  # A copy of even the bias would take 400,000.


def test_tying_saves_one_table_and_padding_rows_are_not_counted():
    untied, tied = make()[1], make(tie_embeddings=True, table_shards=4)[1]
    assert untied.facts["parameters"] == 11 * 6 + (6 + 6 + 1) * 24 + 11 * 7
    assert tied.facts["parameters"] == untied.facts["parameters"] - 11 * 6
    shapes = jax.eval_shape(tied.init, KEY)
    assert [shapes[part][name].shape for part, name in tied.row_sharded] == [(12, 6), (12,)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tie_embeddings": True, "head": "adaptive"}, "tie_embeddings needs a head"),
        ({"tie_embeddings": True, "input_layer": "char_cnn"}, "input_layer=embedding"),
        ({"table_shards": 2, "head": "tree"}, "table_shards needs a head"),
        ({"attention": AttentionSettings(scaling="log_n")}, "attention.* has no effect"),
        ({"freeze_body": True}, "init_from"),
        ({"batch_size": 1024, "context": 2048}, "too small"),
        ({"context": 0}, "context"),
        ({"init_from": "run", "vocab_size": 12}, "another vocabulary"),
        ({"init_from": "run", "model": "lstm(width=7, layers=1)"}, "other shapes"),
        ({"word_vectors": "run"}, "no use for vectors"),
    ],
)
def test_settings_that_cannot_work_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        make(saved(), **options)


def test_a_frozen_body_is_copied_and_gets_no_gradient():
    source = saved(tie_embeddings=True, table_shards=4)
    _, task = make(source, init_from="run", freeze_body=True, head="sampled")
    params = task.initial_params()
    assert_trees_equal(params["body"], source.params["body"])
    assert_trees_equal(params["input"]["embedding"], source.params["input"]["embedding"][:11])
    assert not np.allclose(params["head"]["bias"], source.params["head"]["bias"][:11])
    assert set(jax.eval_shape(step(task), task.constants, params)[1]) == {"head"}
    assert set(task.frozen) == {"input", "body"}


def test_dropout_under_a_frozen_body_is_said_to_do_nothing():
    with pytest.warns(UserWarning, match=r"model\.dropout has no effect"):
        make(saved(), init_from="run", freeze_body=True, model="lstm(width=6,layers=1,dropout=0.1)")


def test_a_head_that_has_gained_options_is_still_the_same_head():
    assert is_same("cnn(objective=sampled)", HEADS.fill(f"cnn(objective={HEADS.fill('sampled')})"))
    assert not is_same("cnn(objective=sampled)", "cnn(objective=sampled(num_samples=3))")


def test_heads_with_a_row_a_word_take_over_each_others_weights():
    source = saved(head="sampled")
    assert_trees_equal(make(source, init_from="run")[1].initial_params(), source.params)


def test_a_saved_heads_tables_are_never_rebuilt():
    source = saved(head="adaptive(cutoffs=(4,), div_value=2)")
    tables = source.tables["head"]
    tables["ids"], tables["ranks"] = tables["ids"][::-1], tables["ranks"][::-1]
    resumed = build(source.settings, History(source, open_run))
    _, continued = make(source, init_from="run", head=source.settings.head)
    for task in (resumed, continued):
        assert_trees_equal(task.tables, source.tables)
    assert_trees_equal(continued.initial_params(), source.params)


def test_word_vectors_are_matched_by_spelling_and_reach_the_head():
    source, given = saved(), []
    source.assets["vocabulary"]["words"].reverse()

    def spy(counts, dim, vectors):
        given.append(vectors)
        return softmax_lab.heads.make("full", counts=counts, dim=dim)

    make(source, word_vectors="run", head=spy, vocab_size=12)
    rows = source.params["input"]["embedding"][::-1]
    np.testing.assert_array_equal(given[0], [*rows, rows[1]])  # The twelfth word is new: <unk>.


def test_perplexity_matches_a_float64_n_gram_model(tmp_path):
    run = saved(model="feed_forward(order=3, width=6)")
    (tmp_path / "a.txt").write_text("w2 W3 other\nw10 w2 w2 w7")
    metrics = LanguageModel.from_run(run).evaluate_text(tmp_path / "a.txt")
    ids = np.array([0, 0, 2, 3, 1, 0, 10, 2, 2, 7, 0])
    params = jax.tree.map(np.float64, run.params)
    inputs, layer = params["input"]["embedding"][ids], params["body"]["Dense_0"]
    hidden = np.tanh(np.hstack([inputs[:-2], inputs[1:-1]]) @ layer["kernel"] + layer["bias"])
    logits = hidden @ params["head"]["embedding"].T + params["head"]["bias"]
    nats = np.logaddexp.reduce(logits, axis=1) - logits[np.arange(9), ids[2:]]
    counts = 1100 // np.arange(1, 12)
    assert metrics == pytest.approx(
        {
            "text/perplexity": np.exp(nats.mean()),
            "text/unigram_perplexity": np.exp(-np.log(counts[ids[2:]] / counts.sum()).mean()),
            "text/tokens": 9,
            "text/unknown_tokens": 1,
        },
        rel=1e-5,
    )


def test_the_frequency_bands_multiply_up_to_the_whole_perplexity():
    run = saved(vocab_size=120)
    tokens = np.array([0, 9, 10, 99, 100, 119, 5], np.int32)
    model = LanguageModel.from_run(run)
    surprisal = model.surprisal(tokens)
    bands = surprisal.by_rank(-np.arange(len(surprisal.counts)))
    assert list(bands) == [10, 100, 120]
    whole = (bands[10] ** 3 * bands[100] ** 2 * bands[120] ** 2) ** (1 / 7)
    assert surprisal.perplexity() == pytest.approx(whole)
    # The LSTM's state is carried, so the window's length changes nothing.
    assert model.surprisal(tokens, 10**30).perplexity() == pytest.approx(whole, rel=1e-5)


def test_an_open_head_labels_its_perplexity_an_upper_bound():
    assert make(head="char_lstm(closed=False)")[1].facts["perplexity_is_upper_bound"]
    assert not make(head="char_lstm")[1].facts["perplexity_is_upper_bound"]


def test_a_run_learns_a_text_and_continues_it_once_the_corpus_is_gone(tmp_path):
    corpus = tmp_path / "text.txt"
    corpus.write_text("One two, one three.\n红楼梦\n" * 40)
    overrides = TINY | {"model": "lstm(width=16, layers=1)", "steps": 150, "learning_rate": 0.03}
    config = softmax_lab.default_config("language_model")
    config.update(overrides | {"context": 8, "devices": 2, "data": {"source": str(corpus)}})
    metrics = softmax_lab.train(config, tmp_path / "run")["metrics"]
    assert metrics["test/tokens"] == 22
    assert metrics["test/perplexity"] < 1.5 < 8 < metrics["test/unigram_perplexity"]
    corpus.unlink()
    model = LanguageModel.from_run(open_run(tmp_path / "run"))
    assert model.generate("ONE two", length=8, temperature=0) == "ONE two, one three.\n红楼梦"
    samples = [model.generate("", length=20, temperature=9, seed=seed) for seed in (1, 1, 2)]
    assert samples[0] == samples[1] != samples[2]
