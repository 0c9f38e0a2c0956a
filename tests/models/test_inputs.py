import functools

import jax
import numpy as np
import pytest

from softmax_lab import optim
from softmax_lab.models.inputs import INPUT_LAYERS
from tests.heads.character_oracles import cnn_vectors

WORDS = ["a", "bé", "红", "dd"]
IDS = np.array([[2, 0, 2], [1, 2, 0]])
COTANGENT = np.float32(np.random.default_rng(0).standard_normal((2, 3, 4)))


@functools.cache
def embed(name):
    layer = INPUT_LAYERS.bind(name)(WORDS, 4, 0.5)

    @jax.jit
    def run(key):
        params = layer.init(key)
        vectors, pullback = layer.embed(params, IDS)
        return params, vectors, pullback(COTANGENT)

    return layer, *jax.device_get(run(jax.random.key(0)))


@pytest.mark.parametrize("name", INPUT_LAYERS.names())
def test_padding_gives_zeros_and_an_id_past_the_vocabulary_nan(name):
    layer, params, vectors, _ = embed(name)
    ids = np.array([[2, -1, -(2**32) + 1], [4, 2**32 + 1, 2**31]])
    found = np.asarray(jax.jit(lambda params: layer.embed(params, ids)[0])(params))
    np.testing.assert_allclose(found[0, 0], vectors[0, 0], atol=1e-6)
    assert not found[0, 1:].any() and np.isnan(found[1]).all()


def test_a_tables_gradient_is_its_rows_summed_over_repeats():
    _, params, vectors, grads = embed("embedding")
    np.testing.assert_array_equal(vectors, params["embedding"][IDS])
    assert isinstance(grads["embedding"], optim.RowGrad)
    expected = [COTANGENT[index == IDS].sum(axis=0) for index in range(4)]
    np.testing.assert_allclose(optim.to_dense(grads)["embedding"], expected, atol=1e-6)


def test_the_character_layer_and_its_gradient_match_the_oracle():
    layer, params, vectors, grads = embed("char_cnn")

    def oracle(params):
        return cnn_vectors(params, np.asarray(layer.spellings))[IDS]

    np.testing.assert_allclose(vectors, oracle(params), atol=1e-5)
    rng = np.random.default_rng(1)
    direction = jax.tree.map(lambda leaf: rng.standard_normal(leaf.shape), params)
    ends = [
        oracle(jax.tree.map(lambda p, d, s=s: p + s * d, params, direction)) for s in (1e-7, -1e-7)
    ]
    slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, grads, direction)))
    np.testing.assert_allclose(slope, np.vdot(ends[0] - ends[1], COTANGENT) / 2e-7, rtol=1e-3)
