"""The task `sequences`: its scores, its models, and a user's generator."""

import dataclasses
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import softmax_lab
from softmax_lab import Example, tasks
from softmax_lab.errors import InputError
from softmax_lab.models.attention_maps import attention_maps
from softmax_lab.tasks.config import read_settings
from softmax_lab.tasks.task import History
from softmax_lab.trained import evaluate
from tests.registries import restore_afterwards


@pytest.fixture(autouse=True)
def _leave_no_trace(monkeypatch):
    restore_afterwards(monkeypatch)


def build(config, overrides):
    settings = read_settings(softmax_lab.load_config(config, overrides))
    return tasks.build(settings, History(None, lambda folder: None))


def test_max_retrieval_is_learnt_and_each_seed_has_a_curve(tmp_path):
    overrides = {"steps": 300, "batch_size": 32, "replicas": 2, "devices": 1, "train_length": 5}
    overrides |= {"test_length": 20, "test_strings": 64, "generator.classes": 3}
    summary = softmax_lab.train(softmax_lab.load_config("max_retrieval", overrides), tmp_path)
    assert min(summary["replicas"]["valid/accuracy"]) > 0.85
    curve = summary["curves"]["test/bits_by_length"]
    assert list(map(int, curve)) == [5, 20]
    assert list(curve.values())[-1] == summary["replicas"]["test/bits"]
    assert summary["variants"]["generator"] == "max_retrieval(classes=3, shortest=5)"
    assert 0 < summary["metrics"]["attention/layer_0/entropy"] < math.log(5)
    assert summary["chance_accuracy"] == pytest.approx(1 / 3)

    # The finished run is tested at a length that its config did not name as the longest.
    shorter = evaluate(tmp_path, {"test_length": 5})
    assert shorter["test/bits"] == pytest.approx(np.mean(curve["5"]))
    records = softmax_lab.read_runs(tmp_path)
    assert [record["test/bits@20"] for record in records] == curve["20"]

    first, second = (softmax_lab.load_model(tmp_path, replica=index) for index in (None, 1))
    drawn = second.examples(5, 64)
    inputs = drawn.tokens, drawn.features
    logits, maps = second.logits(*inputs), second.attention(*inputs)
    assert np.mean(logits.argmax(-1) == drawn.targets) > 0.85
    assert maps.shape == (64, 1, 1, 1, 5) and not np.allclose(logits, first.logits(*inputs))
    assert np.mean(maps[:, 0, 0, 0].argmax(-1) == drawn.features[..., 0].argmax(-1)) > 0.8
    with pytest.raises(InputError, match="has 2 replicas"):
        softmax_lab.load_model(tmp_path, replica=2)
    with pytest.raises(InputError, match="features of max_retrieval"):
        second.attention(drawn.tokens)


class Echo(nn.Module):
    """Answers with the token that it reads, at odds of 3 to 1."""

    @nn.compact
    def __call__(self, tokens, features, answers):
        scale = self.param("scale", lambda key: jnp.log(3.0))
        return scale * nn.one_hot(tokens[:, -answers:], 2)


@pytest.mark.parametrize(("whole", "accuracy"), [(False, 2 / 3), (True, 0)])
def test_the_scores_count_only_the_answers_that_are_asked_for(whole, accuracy):
    def fixed(key, length):
        tokens, targets = jnp.ones(length, int), jnp.array([1, -1, 0, 1])
        return Example(tokens=tokens, targets=targets, vocab_size=2, classes=2, whole=whole)

    softmax_lab.register_generator("fixed", fixed)
    softmax_lab.register_model("echo", Echo, task="sequences")
    task = build(
        "sequences", {"generator": "fixed", "model": "echo", "test_length": 32, "test_strings": 100}
    )
    found = task.evaluate({"scale": np.log([3.0])}, True).scalars
    bits = (2 * math.log2(4 / 3) + math.log2(4)) / 3
    assert found["test/accuracy"] == pytest.approx([accuracy], abs=0, rel=1e-6)
    assert found["test/bits"] == pytest.approx([bits], rel=1e-5)  # A sum in float32.
    assert not whole or found["test/answer_accuracy"] == pytest.approx([2 / 3])


def test_the_transformer_sees_neither_padding_nor_later_tokens():
    constructor = tasks.models("sequences").bind("transformer(width=4, layers=1)")
    module = constructor(attention={"scaling": "log_n"}, vocab_size=100, classes=3, longest=6)
    tokens = jnp.array([[-1, -1, 5, 6, 7, 8], [5, 6, 7, 9, -1, -1]])
    shapes = jax.eval_shape(lambda key: module.init(key, tokens, None, 6), jax.random.key(0))
    random = np.random.default_rng(0)
    variables = jax.tree.map(lambda leaf: random.standard_normal(leaf.shape, np.float32), shapes)
    left, right = jax.jit(module.apply, static_argnums=3)(variables, tokens, None, 6)
    np.testing.assert_allclose(left[2:5], right[:3], atol=1e-5)
    assert not np.allclose(left[5], right[3], atol=1e-3)


def test_attention_maps_come_in_the_order_of_the_layers_and_ignore_padding():
    call = "transformer(width=4, positions=none, window=2, global_layers=(1,))"
    module = tasks.models("sequences").bind(call)(vocab_size=9, classes=3, longest=4)
    tokens = jnp.array([[-1, 5, 6, 7]])
    shapes = jax.eval_shape(lambda key: module.init(key, tokens, None, 1), jax.random.key(0))
    params = jax.tree.map(lambda leaf: np.zeros(leaf.shape, np.float32), shapes["params"])
    maps = attention_maps(module, params, tokens, None, 1, is_query=tokens >= 0)
    # With weights of zero, each query spreads evenly over the keys that it sees.
    shared = [[0, 0, 0, 0], [0, 1, 0, 0], [0, 1 / 2, 1 / 2, 0]]
    wanted = [[*shared, [0, 0, 1 / 2, 1 / 2]], [*shared, [0, 1 / 3, 1 / 3, 1 / 3]]]
    np.testing.assert_allclose(maps[0, :, 1], wanted, atol=1e-6)


GOOD = Example(tokens=np.zeros(3, int), targets=np.zeros(1, int), vocab_size=2, classes=2)


def changed(**changes):
    return lambda key, length: dataclasses.replace(GOOD, **changes)


@pytest.mark.parametrize(
    ("generate", "message"),
    [
        (lambda key, length: (GOOD.tokens, GOOD.targets), "must return a softmax_lab.Example"),
        (lambda key, length: GOOD if jax.random.bernoulli(key) else None, "no Python `if`"),
        (lambda key, length: dataclasses.replace(GOOD, classes=length), "the same vocab_size"),
        (lambda key: GOOD, r"must take \(key, length\)"),
        (changed(tokens=np.zeros(3)), "array of integers"),
        (changed(targets=np.zeros(4, int)), "from 1 to 3"),
        (changed(features=np.zeros(3)), "a row for each token"),
        (changed(tokens=np.full(3, 2)), "drew the token 2"),
        (changed(targets=np.full(1, 2)), "drew the target 2"),
        (changed(targets=np.full(1, -1)), "asks for no answer"),
    ],
)
def test_a_generator_that_breaks_the_contract_is_refused(generate, message):
    with pytest.raises(InputError, match=message):
        softmax_lab.register_generator("mine", generate)
        build("sequences", {"generator": "mine"})


def test_a_generator_that_masks_most_targets_is_still_scored_on_enough_answers():
    def one_answer(key, length):
        tokens = jax.random.randint(key, (length,), 0, 2)
        targets = jnp.where(jnp.arange(length) == 0, jax.random.bernoulli(key) * 1, -1)
        return Example(tokens=tokens, targets=targets, vocab_size=2, classes=2)

    softmax_lab.register_generator("one_answer", one_answer)
    sizes = {"train_length": 64, "test_length": 64, "test_strings": 64, "replicas": 1}
    task = build("recall", {"generator": "one_answer", "model.layers": 1, **sizes})
    params = jax.jit(jax.vmap(task.init))(jax.random.split(jax.random.key(0), 1))
    assert (
        0.2 < task.evaluate(params, False).scalars["test/accuracy"] < 0.8
    )  # One answer gives 0 or 1.
