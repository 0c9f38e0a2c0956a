import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from softmax_lab import attention
from softmax_lab.attention import dot_product
from softmax_lab.errors import InputError
from tests.attention import oracles

Q, K, V = np.random.default_rng(1).standard_normal((3, 1, 8, 2, 4), np.float32)
CAUSAL = np.tri(8, dtype=bool)
close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=2e-5)


@pytest.fixture
def kernel_calls(monkeypatch):
    """The implementation that each call of the kernel asked for. XLA's stands in for cuDNN."""
    calls, kernel = [], jax.nn.dot_product_attention

    def spy(*args, implementation="xla", **kwargs):
        calls.append(implementation)
        return kernel(*args, **kwargs)

    monkeypatch.setattr(jax.nn, "dot_product_attention", spy)
    return calls


def test_the_fused_kernel_is_taken_only_where_it_drops_nothing(kernel_calls):
    attention.attend(Q, K, V, normalizer="sink")
    narrow = jax.jit(attention.attend)(Q, K, V[..., :2])
    close(narrow, oracles.attend(Q, K, V[..., :2], "sqrt_d", "softmax", True))
    with jax.enable_x64(True):
        wide = jax.jit(attention.attend)(*(x.astype(np.float64) for x in (Q, K, V)))
    np.testing.assert_allclose(wide, oracles.attend(Q, K, V, "sqrt_d", "softmax", True), 1e-12)
    assert kernel_calls == []
    attention.attend(Q, K, V, scaling="cosine", mask=CAUSAL)
    assert kernel_calls == ["xla"]


def test_cudnn_gets_each_query_s_own_n_and_no_call_that_it_would_misalign(
    kernel_calls, monkeypatch
):
    monkeypatch.setattr(dot_product, "_cudnn", lambda q: True)
    for causal, mask in ((True, CAUSAL), (False, True)):
        expected = oracles.attend(Q, K, V, "log_n", "softmax", mask)
        attend = jax.jit(functools.partial(attention.attend, scaling="log_n", causal=causal))
        close(attend(Q, K, V), expected)
        close(attend(Q[:, 4:], K, V), expected[:, 4:])
    assert kernel_calls == ["cudnn", "xla", "cudnn", "cudnn"]


def test_memory_grows_with_the_length_not_its_square():
    def temporary_bytes(length):
        gradient = jax.grad(lambda x: attention.attend(x, x, x, scaling="log_n", causal=True).sum())
        x = jax.ShapeDtypeStruct((1, length, 1, 8), jnp.float32)
        return jax.jit(gradient).lower(x).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(16_000) < 5 * temporary_bytes(4_000) < 4_000**2 * 4 * 5


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_keeps_its_type_and_counts_keys_exactly(dtype):
    counts = []

    def spy(query, visible):
        counts.append(visible)
        return attention.log_n(query, visible)

    q, k, v = np.random.default_rng(2).standard_normal((3, 1, 301, 1, 4)).astype(dtype)
    output, count = jax.jit(lambda: (attention.attend(q[:, :1], k, v, scaling=spy), counts[0]))()
    assert output.dtype == dtype and count.item() == 301
    expected = oracles.attend(q[:, :1], k, v, "log_n", "softmax", True)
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
    ],
)
def test_a_mistake_is_named(arguments, message):
    with pytest.raises(InputError, match=message):
        attention.attend(**{"q": Q, "k": K, "v": V} | arguments)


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


@pytest.mark.parametrize(("batch", "broadcast"), [((), True), ((2, 3), False)])
def test_make_equals_flax_s_attention_with_a_float_mask_and_dropout(batch, broadcast):
    x = np.random.default_rng(3).standard_normal((*batch, 5, 4), np.float32)

    @jax.jit
    def outputs(key):
        flax_s = nn.MultiHeadDotProductAttention(
            2, dropout_rate=0.5, broadcast_dropout=broadcast, deterministic=False
        )
        shapes = jax.eval_shape(flax_s.init, key, x)
        variables = jax.tree.map(lambda s: np.cos(np.arange(s.size)).reshape(s.shape), shapes)
        options = {"mask": nn.make_causal_mask(x[..., 0]), "rngs": {"dropout": key}}
        return [
            module.apply(variables, x, sow_weights=True, mutable="intermediates", **options)
            for module in (flax_s, flax_s.clone(attention_fn=attention.make()))
        ]

    jax.tree.map(close, *outputs(jax.random.key(0)))


def test_make_applies_its_variants_and_refuses_a_wrong_name_at_once():
    output = attention.make(scaling="log_n", normalizer="sparsemax")(Q, K, V, mask=CAUSAL * 1.0)
    close(output, oracles.attend(Q, K, V, "log_n", "sparsemax", CAUSAL))
    with pytest.raises(InputError, match="Unknown scaling"):
        attention.make(scaling="sqrt")
