"""What must hold for every pair of a scaling and a normaliser.

The calls are eager and share their shapes, so that the pairs share their compiled operations.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from softmax_lab import attention
from tests.attention import oracles

LENGTH, REAL = 8, 4
RANDOM = np.random.default_rng(0)
Q, COTANGENT = RANDOM.standard_normal((2, 1, LENGTH, 4, 4), np.float32)
K, V = RANDOM.standard_normal((2, 1, LENGTH, 2, 4), np.float32)
BIAS = RANDOM.standard_normal((1, 4, LENGTH, LENGTH), np.float32)
BIAS[:, 0, 3] = BIAS[:, 1, :, 4] = -np.inf
MASK = RANDOM.random((1, 4, LENGTH, LENGTH)) < 0.9
MASK[:, :, 0] = False  # Query 0 sees no key, and query 1 only key 2.
MASK[:, :, 1] = np.arange(LENGTH) == 2
INPUTS = {"q": Q, "k": K, "v": V, "bias": BIAS, "alibi_slopes": np.float32([0.5, 0.1, 0, 0])}
EVERY_OPTION = {
    "mask": MASK,
    "window": (4, 2),
    "segment_ids": np.array([[7, 7, 7, 7, 7, 0, 7, 0]]),
    "key_lengths": np.array([7]),
    "query_offset": np.array([1]),
}
VISIBLE, _ = oracles.pairs(BIAS.shape, bias=BIAS, **EVERY_OPTION)

close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=2e-5)


@pytest.fixture(params=itertools.product(oracles.SCORES, oracles.WEIGHTS), ids="-".join)
def pair(request):
    return {"scaling": request.param[0], "normalizer": request.param[1]}


def with_junk(inputs, junk):
    """The inputs with junk in all that goes unseen, and in the queries that see nothing."""
    blind = ~VISIBLE.any(3).swapaxes(1, 2)[..., None]
    unseen = ~VISIBLE.reshape(1, 2, -1, LENGTH).any(2).swapaxes(1, 2)[..., None]
    places = {"q": blind, "k": unseen, "v": unseen, "bias": ~MASK}
    assert all(place.any() for place in places.values())
    filled = (np.where(at, np.float32(junk), inputs[name]) for name, at in places.items())
    return inputs | dict(zip(places, filled, strict=True))


def output_and_gradients(inputs, pair):
    output, pullback = jax.vjp(lambda x: attention.attend(**x, **EVERY_OPTION, **pair), inputs)
    return output, pullback(COTANGENT.astype(output.dtype))[0]


def test_every_built_in_variant_has_an_oracle():
    for registry, covered in (
        (attention.SCALINGS, oracles.SCORES),
        (attention.NORMALIZERS, [*oracles.WEIGHTS, "stick_breaking"]),
    ):
        built_in = {name for name in registry.names() if name in attention.__all__}
        assert built_in == {call.partition("(")[0] for call in covered}


def test_values_and_gradients_match_the_oracle_under_every_option_despite_nan(pair):
    oracle = functools.partial(oracles.attend, **EVERY_OPTION, **pair)
    output, gradients = output_and_gradients(with_junk(INPUTS, np.nan), pair)
    close(output, oracle(**INPUTS))
    random = np.random.default_rng(1)
    directions = {name: random.standard_normal(x.shape) for name, x in INPUTS.items()}
    found = sum(np.vdot(gradients[name], d) for name, d in directions.items())
    close(
        found, np.vdot(oracles.slope(oracle, INPUTS, directions), COTANGENT), rtol=1e-3, atol=2e-4
    )


@pytest.mark.parametrize(
    ("scaling", "normalizer"),
    list(itertools.zip_longest(oracles.SCORES, oracles.WEIGHTS, fillvalue="softmax")),
)
def test_no_unseen_junk_changes_an_output_or_a_gradient_also_in_bfloat16(scaling, normalizer):
    pair = {"scaling": scaling, "normalizer": normalizer}
    clean = output_and_gradients(INPUTS, pair)
    for junk in (np.inf, -np.inf, 3e38):
        jax.tree.map(close, output_and_gradients(with_junk(INPUTS, junk), pair), clean)
    rounded = INPUTS | {name: INPUTS[name].astype(jnp.bfloat16) for name in "qkv"}
    half = {name: x.astype(rounded[name].dtype) for name, x in with_junk(rounded, np.nan).items()}
    output = attention.attend(**half, **EVERY_OPTION, **pair)
    assert output.dtype == jnp.bfloat16
    close(
        np.float32(output), oracles.attend(**rounded, **EVERY_OPTION, **pair), rtol=0.01, atol=0.03
    )


def test_a_query_with_one_key_or_none_and_the_bound_on_entropy(pair):
    inputs = {name: x for name, x in INPUTS.items() if name != "v"}
    weights = np.asarray(attention.weights(**inputs, **EVERY_OPTION, **pair))
    close(weights, oracles.weights(**inputs, **EVERY_OPTION, **pair))
    assert not weights[~VISIBLE].any()
    if not pair["normalizer"].startswith(("sink", "sigmoid", "softpick")):
        close(weights[:, :, 1, 2], 1)
    entropy = np.asarray(attention.entropy(weights))
    assert (entropy >= 0).all() and (entropy <= np.log(np.maximum(VISIBLE.sum(-1), 1)) + 1e-6).all()


def test_padding_and_packing_do_not_change_real_outputs(pair):
    documents = np.arange(LENGTH) // REAL
    for document in (0, 1):
        real = documents == document
        alone = oracles.attend(Q[:, real], K[:, real], V[:, real], **pair)
        junk = [np.where(real[:, None, None], x, np.float32(np.nan)) for x in (Q, K, V)]
        hiding = {"segment_ids": documents[None]} if document else {"mask": real}
        output = np.asarray(attention.attend(*junk, **hiding, **pair))
        close(output[:, real], alone)
        assert np.isnan(output[:, ~real]).all()  # Junk that a query meets is not hushed up.


def test_causal_outputs_ignore_later_tokens_and_equal_cached_decoding(pair):
    options = {"causal": True, **pair}
    full = oracles.attend(Q, K, V, **options)
    cache = [np.where(np.arange(LENGTH)[:, None, None] < REAL, x, np.inf) for x in (K, V)]
    prefill = attention.attend(Q[:, :REAL], *cache, query_offset=np.array(0), **options)
    close(prefill, full[:, :REAL])
    close(attention.attend(Q[:, REAL:], K, V, **options), full[:, REAL:])
