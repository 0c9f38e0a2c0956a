import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from softmax_lab import attention, tasks
from softmax_lab.attention.positions import POSITIONS
from softmax_lab.errors import InputError
from softmax_lab.models import BODIES, encoder_decoder
from softmax_lab.models.architecture import Architecture
from softmax_lab.models.cache import empty_cache
from softmax_lab.models.transformer import Transformer
from tests.models import oracles
from tests.models.oracles import random_variables

X = np.random.default_rng(0).standard_normal((2, 7, 8), np.float32)
close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4)
_, STRETCHED = oracles.ROTARY
ADAPTIVE = "adaptive_scalable(beta=(0, 0, 1, 2), gamma=0.5)"


def small(**options):
    return Architecture(**{"width": 8, "layers": 1, "heads": 4, "head_dim": 4} | options)


@pytest.fixture(autouse=True)
def _relative_positions(monkeypatch):
    def relative(heads):
        return attention.PositionScheme(
            init=lambda key: {"table": jnp.zeros((5, heads))},
            bias=lambda params, i, j: jnp.asarray(params["table"])[jnp.clip(i - j, -2, 2)],
        )

    monkeypatch.setitem(POSITIONS._functions, "relative", relative)


CAUSAL = {
    "defaults": {"scaling": "log_n", "layers": 2},
    "gpt2": {"positions": "learnt", "activation": "gelu_tanh", "layer_norm_eps": 0.1},
    "qwen2": {"kv_heads": 2, "norm_type": "rms", "activation": "swiglu", "biases": "qkv"},
    "qwen3": {"kv_heads": 1, "biases": "none", "qk_norm": True, "positions": STRETCHED},
    "gated": {"output_gate": True, "window": 3, "positions": "alibi", "activation": "gelu"},
    "asentmax": {"positions": "alibi(share=0.5)", "scaling": ADAPTIVE, "normalizer": "entmax"},
    "own_bias": {"positions": "relative", "scaling": "cosine(learn_gain=True)", "kv_heads": 2},
    "forgetting": {"positions": "forgetting", "layers": 2, "kv_heads": 2},
    "hard_alibi": {"positions": "hard_alibi(local=3)", "scaling": "log_n"},
    "scale_invariant": {"positions": "scale_invariant(tau=2)", "normalizer": "stick_breaking"},
}


@pytest.mark.parametrize("options", CAUSAL.values(), ids=CAUSAL)
def test_the_whole_pass_and_cached_decoding_match_a_numpy_transformer(options):
    model = Transformer(a := small(causal=True, **options))
    variables = random_variables(model, X)

    def decode(cache, x):
        return model.apply(variables, x[:, None], cache=cache)[::-1]

    @jax.jit
    def run(x):
        prefill, cache = model.apply(variables, x[:, :3], cache=empty_cache(a, 2, 9))
        _, decoded = jax.lax.scan(decode, cache, jnp.tile(x[:, 3:], (1, 2, 1)).swapaxes(0, 1))
        return model.apply(variables, x)[0], prefill, decoded[:, :, 0].swapaxes(0, 1)

    whole, prefill, decoded = jax.device_get(run(X))
    expected = oracles.transformer(a, variables["params"], X)
    close(whole, expected)
    close(np.concatenate([prefill, decoded[:, :4]], 1), expected)
    assert np.isfinite(decoded[:, :6]).all() and np.isnan(decoded[:, 6:]).all(), "past the cache"


@pytest.mark.parametrize(
    "options",
    [
        {"norm": "post", "normalizer": "sparsemax", "positions": "relative"},
        {"norm": "none", "scaling": "mup", "head_dim": 3, "positions": "alibi", "window": 2},
    ],
)
def test_an_encoder_and_its_first_row_alone_match_a_numpy_transformer(options):
    model = Transformer(a := small(**options))
    variables = random_variables(model, X)
    whole, first = jax.jit(lambda x: [model.apply(variables, x, rows=n)[0] for n in (None, 1)])(X)
    expected = oracles.transformer(a, variables["params"], X)
    close(whole, expected)
    close(first, expected[:, :1])


REAL = np.array([[0, 0, 1, 1, 1, 1, 0], [1, 1, 1, 1, 0, 0, 0]], bool)
PADDINGS = {
    "real": (REAL, {"real": REAL}),
    "lengths": (REAL[[1, 1]], {"lengths": np.array([4, 4])}),
    "segments": (REAL, {"segments": 1 * REAL, "positions": np.where(REAL, REAL.cumsum(1) - 1, -9)}),
}


@pytest.mark.parametrize(
    ("kind", "padding"), [("parity", "real"), ("sinusoidal", "lengths"), ("learnt", "segments")]
)
def test_junk_under_padding_changes_no_output_and_no_gradient(kind, padding):
    model = Transformer(small(positions=kind, scaling="log_n"))
    variables, (real, how) = random_variables(model, X), PADDINGS[padding]
    padded = np.full_like(X, np.nan)
    padded[real] = X[:, :4].reshape(8, 8)

    def total(variables, x, real, /, **how):
        return jnp.sin(model.apply(variables, x, **how)[0][real]).sum()

    @jax.jit
    def both(variables):
        run = functools.partial(jax.value_and_grad(total), variables)
        return run(padded, real, **how), run(X[:, :4], np.ones((2, 4), bool))

    jax.tree.map(functools.partial(close, equal_nan=False), *both(variables))


def test_alibi_follows_the_caller_s_ids_and_not_the_padding_between_them():
    model = Transformer(a := small(positions="alibi", causal=True))
    variables, real = random_variables(model, X), np.array([[1, 1, 0, 0, 1, 1, 0]] * 2, bool)
    hidden, _ = jax.jit(model.apply)(variables, X, real=real, positions=real.cumsum(1))
    close(
        np.asarray(hidden)[:, real[0]], oracles.transformer(a, variables["params"], X[:, real[0]])
    )


def test_a_translation_decodes_as_it_trains_under_the_newer_options():
    options = {"kv_heads": 2, "qk_norm": True, "biases": "none", "positions": "alibi", "window": 3}
    model = encoder_decoder.transformer(width=8, layers=1, dropout=0.0, **options)
    source = encoder_decoder.Packing(1 * REAL[[1, 1]], np.tile(np.arange(7), (2, 1)))
    target = source._replace(segments=np.ones((2, 7), int))
    apply = functools.partial(model.apply, random_variables(model, X, source, X, target))

    @jax.jit
    def both(x):
        memory = apply(x, source, method="encode")

        def decode(cache, token):
            return apply(token[:, None], memory, cache, method="decode")[::-1]

        _, decoded = jax.lax.scan(decode, model.empty_cache(2, 7), X.swapaxes(0, 1))
        return decoded[:, :, 0].swapaxes(0, 1), apply(x, source, X, target)

    close(*both(np.where(source.segments[..., None], X, np.nan)), equal_nan=False)


@pytest.mark.parametrize("options", ["positions=learnt, norm=post", "positions=alibi, window=3"])
def test_layer_by_layer_gives_the_whole_models_vectors_with_a_cache_or_without(options):
    body = BODIES.build(
        f"transformer(width=8, heads=2, {options})",
        attention={"scaling": "ssmax", "normalizer": "sink"},
    )
    variables = random_variables(body, X, ())
    whole, infer = jax.jit(body.apply)(variables, X, ())[0], body.infer
    close(infer(variables["params"], X)[0], whole)
    cache = jax.tree.map(np.array, body.decoding_carry(2, 7))
    for part in (slice(0, 3), slice(3, 6)):
        hidden, cache = infer(variables["params"], X[:, part], cache)
        close(hidden, np.asarray(whole)[:, part])


@pytest.mark.parametrize(("scaled", "factor"), [(True, 8**0.5), (False, 1)])
def test_embeddings_are_multiplied_by_the_root_of_the_width_unless_told_not_to(scaled, factor):
    body = BODIES.build(f"transformer(width=8, heads=2, layers=1, scale_embeddings={scaled})")
    variables = random_variables(body, X, ())
    expected = oracles.transformer(
        body.architecture, variables["params"]["transformer"], factor * X
    )
    close(jax.jit(body.apply)(variables, X, ())[0], expected)


@pytest.mark.parametrize(
    ("scaling", "normalizer", "starts"),
    [
        ("ssmax(s=0.5)", "sink", {"scaling_s": 0.5, "normalizer_logit": 0}),
        ("cosine(gain=3, learn_gain=True)", "softmax", {"scaling_gain": 3}),
        (ADAPTIVE, "softmax", {"scaling_beta": 0, "scaling_gamma": 0}),
    ],
)
def test_learnt_options_start_at_the_call_string_s_values(scaling, normalizer, starts):
    model = Transformer(small(scaling=scaling, normalizer=normalizer))
    fixed = scaling.replace("learn_gain=True", "")
    held = Transformer(small(scaling=fixed, normalizer=normalizer, learn_per_head=False))
    others = random_variables(held, X)
    assert set(others["params"]["layer_0"]["attention"]) == {"query", "key_value", "output"}

    def run(learnt):
        variables = jax.tree.map(lambda leaf: leaf, others)
        variables["params"]["layer_0"]["attention"] |= learnt
        return model.apply(variables, X)[0][..., 0].sum()

    @jax.jit
    def start(key):
        first = model.init(key, X)["params"]["layer_0"]["attention"]
        learnt = {name: first[name] for name in starts}
        return learnt, *jax.value_and_grad(run)(learnt), held.apply(others, X)[0][..., 0].sum()

    learnt, value, gradients, expected = jax.device_get(start(jax.random.key(0)))
    close(value, expected)
    for name, first in starts.items():
        close(learnt[name], first)
        assert np.isfinite(gradients[name]).all() and gradients[name][2:].all()


def test_the_body_drops_out_only_in_training_and_reports_each_layer():
    body = BODIES.build("transformer(width=8, heads=2, dropout=0.5)", dtype=jnp.bfloat16)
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
    ("arguments", "idle"),
    [
        ("max_positions=64", "max_positions"),
        ("max_positions=64, positions=alibi", "max_positions"),
        ("norm=none, layer_norm_eps=0.1", "layer_norm_eps"),
        ("norm=none, norm_type=rms", "norm_type"),
        ("learn_per_head=False", "learn_per_head"),
    ],
)
def test_an_option_that_does_nothing_warns_and_works(arguments, idle):
    with pytest.warns(UserWarning, match=f"model.{idle} has no effect") as caught:
        assert BODIES.build(f"transformer({arguments})").width == 128
    assert len(caught) == 1


@pytest.mark.parametrize("task", ["language_model", "formal_language", "scratchpad", "translation"])
def test_a_stored_run_s_filled_in_options_give_the_same_model_and_no_warning(task, recwarn):
    models, given = tasks.models(task), "transformer(positions=rotary, norm=none)"
    filled = models.fill(given)
    assert "positions=rotary(base=10000.0, stretch=none" in filled and models.fill(filled) == filled
    first, again = (models.build(call, alphabet="01", lengths=[3]) for call in (given, filled))
    assert vars(first.architecture) | {"positions": 0} == vars(again.architecture) | {
        "positions": 0
    }
    assert not recwarn


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("width=8, heads=3", "must divide width"),
        ("kv_heads=3", "must divide heads"),
        ("width=8, heads=8", "even head_dim"),
        ("positions=parity", "whole length"),
        ("positions=rotery", "Did you mean 'rotary'"),
        ("width=8, positions=learnt, max_positions=6", "raise model.max_positions"),
        ("width=4, heads=1", r"inputs must be \[batch, at least 1, 4\]"),
        ("layer_norm_eps=1e39", "above 1e12"),
    ],
)
def test_a_mistake_is_named(arguments, message):
    with pytest.raises(InputError, match=message):
        random_variables(BODIES.build(f"transformer({arguments})"), X, ())


@pytest.mark.parametrize("name", ["positions", "real", "lengths", "segments"])
def test_an_array_of_the_wrong_shape_is_refused(name):
    with pytest.raises(InputError, match=f"{name} must be"):
        Transformer(small()).init(jax.random.key(0), X, **{name: np.ones((2, 1), int)})


@pytest.mark.parametrize("name", ["forgetting", "hard_alibi", "own_bias"])
def test_a_scheme_treats_packed_documents_as_separate_ones(name):
    model = Transformer(a := small(causal=True, **CAUSAL[name]))
    variables, segments = random_variables(model, X), np.array([[1, 1, 1, 2, 2, 2, 2]] * 2)
    found = jax.jit(model.apply)(variables, X, segments=segments)[0]
    parts = [oracles.transformer(a, variables["params"], x) for x in np.split(X, [3], 1)]
    close(found, np.concatenate(parts, 1))


def test_an_encoder_refuses_a_scheme_that_needs_causality():
    with pytest.raises(InputError, match="needs a causal model"):
        small(positions="forgetting")
