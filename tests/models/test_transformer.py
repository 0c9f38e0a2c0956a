import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from softmax_lab.errors import InputError
from softmax_lab.models import BODIES, positions
from softmax_lab.models.architecture import Architecture
from softmax_lab.models.transformer import Transformer
from tests.attention import oracles

X = np.random.default_rng(0).standard_normal((2, 7, 8), np.float32)
close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4)


def random_variables(module, *inputs):
    """Drawn by NumPy, which needs no compilation, and with no gain at 1 or bias at 0."""
    random, shapes = (
        np.random.default_rng(1),
        jax.eval_shape(module.init, jax.random.key(0), *inputs),
    )
    return jax.tree.map(lambda leaf: random.normal(0, 0.5, leaf.shape).astype(np.float32), shapes)


def reference(a, params, x):
    def linear(p, x):
        return x @ p["weight"].T + p["bias"]

    def norm(p, x):
        x = x - x.mean(-1, keepdims=True)
        return x / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * p["scale"] + p["bias"]

    def attention(p, x):
        q, k, v = (
            part.reshape(*x.shape[:2], a.heads, a.head_dim)
            for part in (linear(p["query"], x), *np.split(linear(p["key_value"], x), 2, -1))
        )
        mask = np.tri(x.shape[1], dtype=bool) if a.causal else True
        mixed = oracles.attend(q, k, v, a.scaling, a.normalizer, mask)
        return linear(p["output"], mixed.reshape(*x.shape[:2], -1))

    def feed_forward(p, x):
        return linear(p["output"], np.maximum(linear(p["hidden"], x), 0))

    x = x.astype(np.float64) + params["positions"]["table"][: x.shape[1]]
    for layer in (params[f"layer_{index}"] for index in range(a.layers)):
        for name, f in (("attention", attention), ("feed_forward", feed_forward)):
            gains = layer.get(f"{name}_residual", {}).get("norm")
            x = x + f(layer[name], norm(gains, x) if a.norm == "pre" else x)
            x = norm(gains, x) if a.norm == "post" else x
    return norm(params["final_norm"], x) if a.norm == "pre" else x


@pytest.mark.parametrize(
    "options",
    [
        {"norm": "pre", "causal": True, "scaling": "log_n"},
        {"norm": "post", "normalizer": "sparsemax"},
        {"norm": "none", "scaling": "mup", "head_dim": 3},
    ],
)
def test_the_transformer_matches_a_numpy_one(options):
    architecture = Architecture(width=8, layers=2, heads=2, positions="learnt", **options)
    model = Transformer(architecture)
    variables = random_variables(model, X)
    close(jax.jit(model.apply)(variables, X)[0], reference(architecture, variables["params"], X))


@pytest.mark.parametrize("kind", ["sinusoidal", "parity"])
def test_padding_on_either_side_does_not_change_real_outputs(kind):
    model = Transformer(Architecture(width=8, layers=1, heads=2, positions=kind, scaling="log_n"))
    variables, real = random_variables(model, X), np.array([[0, 0, 1, 1, 1, 1, 0]] * 2, bool)

    @jax.jit
    def both():
        return model.apply(variables, X, real=real)[0][:, 2:6], model.apply(variables, X[:, 2:6])[0]

    close(*both())


def test_position_formulas():
    i = np.arange(4)[None]
    angles = i[..., None] * np.array([1, 0.01])
    close(positions.sinusoidal(i, 4), np.concatenate([np.sin(angles), np.cos(angles)], -1))
    waves = np.stack([i / 4 * 2, np.cos(np.pi * i * 0.5)], -1)
    close(positions.waves(i, np.array([[4]]), np.log(np.float32([2, 0.5]))), waves)
    pairs = X[:1, :4, None, :4]
    turned = (pairs[..., :2] + 1j * pairs[..., 2:]) * np.exp(1j * angles[:, :, None])
    close(positions.rotate(pairs, i), np.concatenate([turned.real, turned.imag], -1))


@pytest.mark.parametrize(
    ("kind", "scaling", "normalizer"),
    [("rotary", "ssmax", "sink"), ("learnt", "cosine(log_n=True)", "softmax")],
)
def test_cached_decoding_equals_the_full_pass_also_past_the_context(kind, scaling, normalizer):
    body = BODIES.bind(f"transformer(width=8, heads=2, positions={kind}, max_positions=4)")(
        attention={"scaling": scaling, "normalizer": normalizer}
    )
    variables = random_variables(body, X[:, :4], ())
    apply, carry, decoded = jax.jit(body.apply), body.decoding_carry(2, 4), []
    for place in range(7):
        hidden, carry = apply(variables, X[:, place : place + 1], carry)
        decoded.append(hidden)
    decoded = np.concatenate(decoded, 1)
    close(decoded[:, :4], apply(variables, X[:, :4], ())[0])
    # A full window keeps its newer half, so it starts at token 2, and then at token 4.
    close(decoded[:, 4:6], apply(variables, X[:, 2:6], ())[0][:, 2:])
    close(decoded[:, 6], apply(variables, X[:, [4, 5, 6, 6]], ())[0][:, 2])


def test_per_head_options_start_at_their_values_and_are_learnt_unless_held():
    options = {"width": 8, "layers": 1, "heads": 2, "scaling": "ssmax(s=0.5)", "normalizer": "sink"}
    model = Transformer(Architecture(**options))

    def ours(variables):
        found = variables["params"]["layer_0"]["attention"]
        return [found[name] for name in ("scaling_s", "normalizer_logit") if name in found]

    close(jax.jit(lambda key: ours(model.init(key, X)))(jax.random.key(0)), [[0.5, 0.5], [0, 0]])
    gradient = jax.grad(lambda variables: model.apply(variables, X)[0][..., 0].sum())
    assert np.all(jax.jit(lambda v: ours(gradient(v)))(random_variables(model, X)))
    held = Transformer(Architecture(**options, learn_per_head=False))
    assert ours(random_variables(held, X)) == []


def test_the_body_drops_out_only_in_training_and_reports_each_layer():
    body = BODIES.bind("transformer(width=8, heads=2, dropout=0.5)")(dtype=jnp.bfloat16)
    variables = random_variables(body, X, ())

    @jax.jit
    def run(key):
        noisy, _ = body.apply(variables, X, (), train=True, rngs={"dropout": key})
        return noisy, body.apply(variables, X, ())[0], *body.diagnose(variables["params"], X)

    noisy, plain, scalars, images = jax.device_get(run(jax.random.key(0)))
    assert plain.dtype == jnp.bfloat16 and (noisy != plain).mean() > 0.9
    for layer in (0, 1):
        assert 0 < scalars[f"attention/layer_{layer}/entropy"] < np.log(np.arange(1, 8)).mean()
        picture = images[f"attention/layer_{layer}/head_1"]
        close(picture.max(1), np.ones(7))
        assert not np.triu(picture, 1).any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("width=8, heads=3", "must divide"),
        ("width=8, heads=8", "even head_dim"),
        ("layers=0", "at least 1"),
        ("positions=parity", "Unknown"),
        ("width=8, positions=learnt, max_positions=6", "Raise model.max_positions"),
    ],
)
def test_a_mistake_is_named(arguments, message):
    with pytest.raises(InputError, match=message):
        random_variables(BODIES.bind(f"transformer({arguments})")(), X, ())
