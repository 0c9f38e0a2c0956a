"""What must hold for every pair of a scaling and a normaliser."""

import functools
import itertools

import jax
import numpy as np
import pytest

from softmax_lab import attention
from softmax_lab.attention import dot_product
from tests.attention import oracles

LENGTH, REAL = 8, 4
RANDOM = np.random.default_rng(0)
Q, K, V, COTANGENT = RANDOM.standard_normal((4, 1, LENGTH, 2, 4), np.float32)
BIAS = RANDOM.standard_normal((1, 2, LENGTH, LENGTH), np.float32)
MASK = RANDOM.random((1, 2, LENGTH, LENGTH)) < 0.7
MASK[:, :, 0] = False  # Query 0 sees no key, and query 1 only key 2.
MASK[:, :, 1] = np.arange(LENGTH) == 2
CAUSAL = np.tri(LENGTH, dtype=bool)

close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=2e-5)


@pytest.fixture(params=itertools.product(oracles.SCORES, oracles.WEIGHTS), ids="-".join)
def pair(request):
    return {"scaling": request.param[0], "normalizer": request.param[1]}


def test_every_built_in_variant_has_an_oracle():
    for registry, covered in (
        (attention.SCALINGS, oracles.SCORES),
        (attention.NORMALIZERS, oracles.WEIGHTS),
    ):
        built_in = {name for name in registry.names() if name in attention.__all__}
        assert built_in == {call.partition("(")[0] for call in covered}


def test_values_and_gradients_match_the_oracle(pair):
    def attend(q, k, v, bias):
        return attention.attend(q, k, v, mask=MASK, bias=bias, **pair)

    inputs = (Q, K, V, BIAS)
    output, pullback = jax.vjp(attend, *inputs)
    close(output, oracles.attend(Q, K, V, mask=MASK, bias=BIAS, **pair))
    directions = [np.random.default_rng(i).standard_normal(x.shape) for i, x in enumerate(inputs)]

    def moved(step):
        q, k, v, bias = (x + step * d for x, d in zip(inputs, directions, strict=True))
        return np.vdot(oracles.attend(q, k, v, mask=MASK, bias=bias, **pair), COTANGENT)

    slope = sum(map(np.vdot, pullback(COTANGENT), directions))
    close(slope, (moved(1e-6) - moved(-1e-6)) / 2e-6, atol=2e-4)


def test_a_query_with_one_key_or_none_and_the_bound_on_entropy(pair):
    weights = np.asarray(attention.weights(Q, K, mask=MASK, bias=BIAS, **pair))
    close(weights, oracles.weights(Q, K, mask=MASK, bias=BIAS, **pair))
    assert not weights[~MASK].any()
    if not pair["normalizer"].startswith(("sink", "sigmoid")):
        close(weights[:, :, 1, 2], 1)
    entropy = np.asarray(attention.entropy(weights))
    assert (entropy >= 0).all() and (entropy <= np.log(np.maximum(MASK.sum(-1), 1)) + 1e-6).all()


def test_padding_and_packing_do_not_change_real_outputs(pair):
    documents = np.arange(LENGTH) // REAL
    packed = np.asarray(attention.attend(Q, K, V, mask=documents[:, None] == documents, **pair))
    for document in (0, 1):
        real = documents == document
        alone = attention.attend(Q[:, real], K[:, real], V[:, real], **pair)
        loud = (np.where(real[:, None, None], x, np.float32(1e4)) for x in (Q, K, V))
        close(np.asarray(attention.attend(*loud, mask=real, **pair))[:, real], alone)
        close(packed[:, real], alone)


def test_causal_outputs_ignore_later_tokens_and_equal_cached_decoding(pair):
    full = np.asarray(attention.attend(Q, K, V, causal=True, **pair))
    close(full, oracles.attend(Q, K, V, mask=CAUSAL, **pair))
    q, k, v = (x[:, :REAL] for x in (Q, K, V))
    close(attention.attend(q, k, v, causal=True, **pair), full[:, :REAL])
    close(attention.attend(Q[:, REAL:], K, V, causal=True, **pair), full[:, REAL:])


@pytest.mark.parametrize(
    ("scaling", "normalizer"),
    [("log_n", "softmax"), ("cosine(gain=2, log_n=True)", "entmax"), ("sqrt_d", "sigmoid")],
)
def test_blocks_of_queries_change_neither_values_nor_gradients(scaling, normalizer, monkeypatch):
    def value_and_gradients(*inputs):
        def attend(q, k, v, bias):
            options = {"scaling": scaling, "normalizer": normalizer, "causal": True}
            return attention.attend(q, k, v, mask=MASK, bias=bias, **options)

        output, pullback = jax.vjp(attend, *inputs)
        return output, pullback(COTANGENT)

    whole = value_and_gradients(Q, K, V, BIAS)
    monkeypatch.setattr(dot_product, "QUERY_BLOCK", 3)
    monkeypatch.setattr(dot_product, "MAX_WHOLE_SCORES", 0)
    jax.tree.map(close, jax.jit(value_and_gradients)(Q, K, V, BIAS), whole)
