import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from softmax_lab import attention
from softmax_lab.errors import InputError
from tests.attention import oracles

Q, K, V = np.random.default_rng(1).standard_normal((3, 1, 8, 2, 4), np.float32)
CAUSAL = np.tri(8, dtype=bool)
close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=2e-5)


def test_float64_keeps_its_digits_and_values_may_be_narrower_than_keys():
    with jax.enable_x64(True):
        wide = jax.jit(attention.attend)(*(x.astype(np.float64) for x in (Q, K, V[..., :2])))
    np.testing.assert_allclose(wide, oracles.attend(Q, K, V[..., :2]), 1e-12)


@pytest.mark.parametrize(
    "normalizer", ["softmax", "sink(logit=100000000.5)", "entmax", "adaptive_temperature"]
)
def test_a_shift_of_all_scores_changes_nothing(normalizer):
    """float32 rounds the sink's logit to the shift itself."""
    bias = np.where(CAUSAL, np.float32(1e8), np.float32(3e8))
    expected = (lambda z: np.exp(z) / (1 + np.exp(z).sum())) if "sink" in normalizer else normalizer
    options = {"bias": bias, "causal": True, "normalizer": normalizer}
    output = jax.jit(lambda: attention.attend(Q, K, V, **options))()
    close(output, oracles.attend(Q, K, V, causal=True, normalizer=expected))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_keeps_its_type_and_counts_keys_exactly(dtype):
    counts = []

    def spy(query, visible):
        counts.append(visible)
        return attention.log_n(query, visible)

    q, k, v = np.random.default_rng(2).standard_normal((3, 1, 301, 1, 4)).astype(dtype)
    output, count = jax.jit(lambda: (attention.attend(q[:, :1], k, v, scaling=spy), counts[0]))()
    assert output.dtype == dtype and count.item() == 301
    expected = oracles.attend(q[:, :1], k, v, scaling="log_n")
    close(np.asarray(output, np.float32), expected, atol=0.05)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scaling": "logn"}, "Did you mean 'log_n'"),
        ({"normalizer": "sink(logits=1)"}, "Did you mean 'logit'"),
        ({"normalizer": "entmax(alpha=3)"}, "between 1 and 2"),
        ({"normalizer": "soft_cap(cap=0)"}, "positive"),
        ({"scaling": "entropy_invariant(base=1)"}, "at least 2"),
        ({"scaling": "ssmax(s=(1, 2, 3))"}, "one entry for each head"),
        ({"mask": np.ones(8)}, "must be boolean"),
        ({"mask": np.ones((3, 8), bool)}, "must broadcast"),
        ({"k": K[0]}, "batch, length, heads, dim"),
        ({"v": V[:, :4]}, "shaped like k"),
        ({"q": Q[:, :, :1]}, "multiple of the heads of k"),
        ({"scaling": "cosine(gain=(1, 2, 3, 4))"}, "one entry for each head"),
        ({"scaling": functools.partial(attention.fixed, scale=np.ones((8, 2)))}, "broadcast to"),
        ({"scaling": lambda query, visible: query[:, :1]}, "keep the shapes"),
        ({"normalizer": lambda scores: scores}, "must take `where`"),
        ({"normalizer": lambda scores, where: scores[..., :1]}, "a weight for each score"),
        ({"window": (-1, 0)}, "None for no limit"),
        ({"window": (1, 2, 3)}, "left, right"),
        ({"segment_ids": np.zeros(8, int)}, "batch, length"),
        ({"segment_ids": np.full((1, 8), 2**32 + 1)}, "fit 32 bits"),
        ({"q": Q[:, :4], "segment_ids": np.zeros((1, 8), int)}, "or a pair"),
        ({"key_lengths": np.ones((1, 8), int)}, "have the shape"),
        ({"key_lengths": np.ones(1)}, "whole numbers"),
        ({"query_offset": 2**32}, "must lie within"),
        ({"alibi_slopes": np.ones(8)}, "one entry for each head"),
        ({"implementation": "flash"}, "Unknown implementation"),
    ],
)
def test_a_mistake_is_named(arguments, message):
    with pytest.raises(InputError, match=message):
        jax.eval_shape(lambda: attention.attend(**{"q": Q, "k": K, "v": V} | arguments))


def test_registered_variants_are_called_by_name(monkeypatch):
    def shrink(query, visible, *, by: float = 2.0):
        return query / by / visible

    def relu(scores, *, where):
        return jnp.where(where, jnp.maximum(scores, 0), 0)

    for registry in (attention.SCALINGS, attention.NORMALIZERS):
        monkeypatch.setattr(registry, "_functions", dict(registry._functions))
    attention.register_scaling("shrink", shrink)
    attention.register_normalizer("relu", relu)
    assert (attention.scaling_names()[-1], attention.normalizer_names()[-1]) == ("shrink", "relu")
    expected = np.maximum(np.einsum("bqhd,bkhd->bhqk", Q, K) / 3 / 8, 0)
    close(attention.weights(Q, K, scaling="shrink(by=3)", normalizer="relu"), expected)


@pytest.mark.parametrize(
    ("normalizer", "expected"),
    [
        (lambda scores, *, where: jax.nn.softmax(scores), "softmax"),
        (lambda scores, *, where: jax.nn.softmax(scores) * where, "softmax"),
        (lambda scores, *, where: scores**2 * where, np.square),
        (lambda scores, *, where: scores, np.positive),
    ],
)
def test_a_normalizer_that_ignores_where_cannot_see_the_future(normalizer, expected):
    output = jax.jit(lambda: attention.attend(Q, K, V, normalizer=normalizer, causal=True))()
    close(output, oracles.attend(Q, K, V, normalizer=expected, causal=True))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(
    "options", [{"scaling": "log_n"}, {"normalizer": "sigmoid"}, {"normalizer": "softpick"}]
)
def test_an_additive_mask_is_the_boolean_one(dtype, options):
    is_real = np.arange(8) < 5
    attend = jax.jit(functools.partial(attention.attend, Q, K, V, **options))
    for low in (jnp.finfo(dtype).min, max(-1e9, float(jnp.finfo(dtype).min))):
        close(attend(bias=jnp.where(is_real, 0, jnp.asarray(low, dtype))), attend(mask=is_real))


def test_a_boolean_bias_is_refused():
    with pytest.raises(InputError, match="Pass booleans as mask"):
        attention.attend(Q, K, V, bias=CAUSAL)
