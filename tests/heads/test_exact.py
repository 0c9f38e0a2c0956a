"""`linear_cross_entropy`, `token_stats` and `linear_kl` against float64, under both back ends."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import special

from softmax_lab import heads
from softmax_lab.heads.kernels import tiling
from tests.heads import exact_cases, small_tiles
from tests.heads.cases import assert_close, assert_gradient
from tests.heads.exact_cases import BATCH, DIM, ROWS, WORDS, layer
from tests.heads.oracles import float64

BACK_ENDS = {
    "cpu": small_tiles.CPU._replace(worth_skipping=0),
    "accelerator": small_tiles.ACCELERATOR,
}


@pytest.fixture(params=BACK_ENDS)
def back_end(request):
    with small_tiles.tiles(BACK_ENDS[request.param]):
        yield request.param


def random_call(name, seed):
    """The arguments that have gradients, and the others, with each option on or off by chance."""
    rng = np.random.default_rng([seed, len(name)])
    hidden, table, bias, targets, weights = layer(seed)
    options = {"bias": bias, "soft_cap": 3.0, "temperature": 0.7}
    fixed = {"layout": "dv", "vocab_size": WORDS}
    if name == "linear_cross_entropy":
        options |= {"weights": weights, "z_loss": 0.1, "label_smoothing": 0.2}
    teacher_hidden, teacher_table, teacher_bias, *_ = layer(seed + 1, dim=5)
    if name == "linear_kl":
        options |= {"weights": weights}
        fixed |= {"reverse": True, "teacher_layout": "dv", "teacher_soft_cap": 4.0}
        fixed |= {"teacher_bias": teacher_bias}
    # Seed 0 takes every option, and the others about half of them.
    options, fixed = (
        {k: v for k, v in own.items() if seed == 0 or rng.random() < 0.5}
        for own in (options, fixed)
    )
    if "vocab_size" in fixed:
        table[WORDS:] = bias[WORDS:] = teacher_table[WORDS:] = np.nan
    if name != "token_stats":
        fixed["reduction"] = ("mean", "none", "sum")[seed % 3]
    if name == "linear_kl":
        teacher_table = teacher_table.T if "teacher_layout" in fixed else teacher_table
        fixed |= {"teacher_hidden": teacher_hidden, "teacher_embedding": teacher_table}
    else:
        fixed["targets"] = targets
    return {
        "hidden": hidden,
        "embedding": table.T if "layout" in fixed else table,
        **options,
    }, fixed


def mixed(results):
    """One number that depends on every float among the results."""
    floats = results[:3] if isinstance(results, tuple) else [results]
    return sum(
        (x * np.cos(i + np.arange(x.size)).reshape(x.shape)).sum() for i, x in enumerate(floats)
    )


CALLS = [("linear_cross_entropy", seed) for seed in range(6)]
CALLS += [(name, seed) for name in ("token_stats", "linear_kl") for seed in range(4)]


@pytest.mark.parametrize(("name", "seed"), CALLS)
def test_values_and_gradients_match_float64_over_mixes_of_the_options(back_end, name, seed):
    free, fixed = random_call(name, seed)
    in_bfloat16 = (seed + (back_end == "cpu")) % 3 == 0
    if in_bfloat16:  # The oracle gets the same rounded inputs, so the values must still agree.
        free |= {k: free[k].astype(jnp.bfloat16) for k in ("hidden", "embedding")}

    def ours(free):
        results = getattr(heads, name)(**free, **fixed)
        return mixed(results), results

    grads, results = jax.jit(jax.grad(ours, has_aux=True))(free)
    oracle = functools.partial(getattr(exact_cases, name), **fixed)
    assert_close(jax.tree.leaves(results), jax.tree.leaves(oracle(**free)), 5e-5)
    assert jax.tree.leaves(results)[0].dtype == jnp.float32
    assert grads["embedding"].dtype == grads["hidden"].dtype == free["hidden"].dtype
    for grad, value in zip(*map(jax.tree.leaves, float64((grads, free))), strict=True):
        assert not grad[np.isnan(value)].any()
    point = jax.tree.map(np.nan_to_num, float64(free))
    tolerance = 2e-2 if in_bfloat16 else 1e-4
    assert_gradient(lambda free: mixed(oracle(**free)), [point], [grads], tolerance=tolerance)


@jax.jit
def loss_and_grads(hidden, table, bias, targets, weights):
    def loss(hidden, table, bias):
        return heads.linear_cross_entropy(hidden, table, targets, bias, weights)

    return jax.value_and_grad(loss, (0, 1, 2))(hidden, table, bias)


def exact_loss_and_grads(hidden, table, bias, targets, weights):
    """In closed form, with `1 − p(target)` as the sum of the other words' probabilities."""
    hidden, table, bias, weights = float64((hidden, table, bias, weights))
    z, is_target = (
        hidden @ table.T + (bias - bias.max()),
        np.arange(len(table)) == targets[..., None],
    )
    others = np.where(is_target, 0, special.softmax(z, axis=-1))
    shares = weights * (targets >= 0) / np.sum(weights * (targets >= 0))
    by_logits = shares[..., None] * (others - is_target * others.sum(-1, keepdims=True))
    by_logits, rows = by_logits.reshape(-1, len(table)), hidden.reshape(-1, table.shape[1])
    odds = special.logsumexp(np.where(is_target, -np.inf, z), -1) - np.sum(z, -1, where=is_target)
    grads = (by_logits @ table).reshape(hidden.shape), by_logits.T @ rows, by_logits.sum(0)
    return np.sum(shares * np.logaddexp(0, odds)), grads


def relative_errors(actual, expected):
    pairs = zip(*(jax.tree.leaves(float64(x)) for x in (actual, expected)), strict=True)
    return np.array([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs])


@jax.jit
def with_optax(hidden, table, bias, targets, weights):
    def loss(hidden, table, bias):
        logits = (hidden @ table.T).astype(jnp.float32) + bias
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()

    return jax.value_and_grad(loss, (0, 1, 2))(hidden, table, bias)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_confident_tokens_lose_no_more_digits_than_with_optax(back_end, dtype):
    _, table, bias, targets, _ = layer()
    table, targets = table / np.linalg.norm(table, axis=1, keepdims=True), np.abs(targets) % WORDS
    for margin in (1, 10, 30, 100, 200):
        hidden, ones = (margin * table[targets]).astype(dtype), np.ones(BATCH, "f")
        batch = hidden, table.astype(dtype), bias, targets, ones
        ours, theirs = (
            relative_errors(function(*batch), exact_loss_and_grads(*batch))
            for function in (loss_and_grads, with_optax)
        )
        # Below the rounding of a float32 logit, either side's error is luck.
        assert np.all(ours < 2 * np.maximum(theirs, 2e-7 * margin)), margin
        assert ours.max() < (1e-4 if dtype == jnp.float32 else 5e-3), margin


def test_a_confident_bfloat16_token_pulls_its_row_the_right_way():
    table, hidden = np.float32([[10], [0]]), np.ones((3, 1), jnp.bfloat16)
    grad = jax.jit(jax.grad(heads.linear_cross_entropy, 1))(hidden, table, np.zeros(3, int))
    np.testing.assert_allclose(grad[:, 0], special.expit(-10) * np.array([-1, 1]), rtol=4e-3)


@pytest.mark.parametrize("live", [0, 1, 2, 4, 8, 15, 17, 24])
def test_no_token_is_dropped_whatever_share_is_masked(back_end, live):
    hidden, table, bias, targets, weights = layer()
    kept = np.random.default_rng(live).permutation(targets.size).reshape(BATCH) < live
    targets, weights = np.where(kept, np.abs(targets) % WORDS, -1), 0.5 + np.abs(weights)
    junk = np.where(kept[..., None], hidden, np.nan)
    actual = loss_and_grads(junk, table, bias, targets, np.where(kept, weights, np.inf))
    if live:
        assert_close(actual, exact_loss_and_grads(hidden, table, bias, targets, weights))
    else:
        assert not any(np.any(leaf) for leaf in jax.tree.leaves(actual))


@pytest.mark.parametrize("shift", [1e8, -1e8])
@pytest.mark.parametrize("through", ["bias", "table"])
def test_a_shift_of_all_logits_changes_nothing(back_end, through, shift):
    hidden, table, bias, targets, weights = layer()
    if through == "bias":
        bias = np.float32(shift + 8 * (np.arange(ROWS) % 2))
    else:  # Every logit is then a multiple of 8, which float32 holds exactly at 1e8.
        hidden, table, bias = np.sign(hidden), 8 * np.sign(table) * (np.arange(DIM) < 3), 0 * bias
        hidden[..., 0], table[:, 0] = 1, shift
    batch = hidden, np.float32(table), bias, targets, weights
    (loss, grads), (expected, expected_grads) = loss_and_grads(*batch), exact_loss_and_grads(*batch)
    assert_close((loss, grads[1:]), (expected, expected_grads[1:]))


@pytest.mark.parametrize("ban", [-np.inf, np.finfo("f").min])
def test_banned_words_are_as_good_as_absent(back_end, ban):
    hidden, table, bias, targets, _ = layer()
    kept = np.arange(ROWS) >= 21  # More than a whole chunk is banned.
    targets = np.where(targets < 0, -1, targets % 19)
    (theirs, their_table, *_), options = layer(1), {"temperature": 0.5}
    expected = (
        exact_cases.linear_cross_entropy(
            hidden, table[kept], targets, bias=bias[kept], label_smoothing=0.1, **options
        ),
        exact_cases.token_stats(hidden, table[kept], targets, bias=bias[kept], **options)[:3],
        exact_cases.linear_kl(
            hidden, table[kept], theirs, their_table[kept], bias=bias[kept], **options
        ),
    )
    banned, targets = np.where(kept, bias, ban), np.where(targets < 0, -1, targets + 21)
    grads, actual = everything(
        (hidden, table, banned, 0.5), targets, theirs, their_table, np.where(kept, 0, banned)
    )
    assert_close(actual, expected)
    assert all(np.isfinite(grad).all() for grad in grads) and not np.asarray(grads[1])[~kept].any()


@jax.jit
@functools.partial(jax.grad, has_aux=True)
def everything(free, targets, theirs, their_table, their_bias):
    hidden, table, bias, temperature = free
    options = {"bias": bias, "temperature": temperature}
    results = (
        heads.linear_cross_entropy(hidden, table, targets, label_smoothing=0.1, **options),
        heads.token_stats(hidden, table, targets, **options)[:3],
        heads.linear_kl(hidden, table, theirs, their_table, teacher_bias=their_bias, **options),
    )
    return sum(map(mixed, results)), results


def test_a_banned_target_has_an_infinite_loss_and_finite_gradients(back_end):
    hidden, table, bias, targets, weights = layer()
    bias[targets.max()] = -np.inf
    loss, grads = loss_and_grads(hidden, table, bias, targets, 1 + np.abs(weights))
    assert loss == np.inf and all(np.isfinite(grad).all() for grad in grads)


def test_a_traced_vocab_size_ignores_the_padding():
    hidden, table, bias, targets, _ = layer()
    table[WORDS:] = bias[WORDS:] = np.nan

    def loss(hidden, size):
        return heads.linear_cross_entropy(
            hidden, table, targets, bias, vocab_size=size, label_smoothing=0.1
        )

    def oracle(hidden):
        return exact_cases.linear_cross_entropy(
            hidden, table, targets, bias=bias, vocab_size=WORDS, label_smoothing=0.1
        )

    value, grad = jax.jit(jax.value_and_grad(loss))(hidden, WORDS)
    assert_close(value, oracle(hidden))
    assert_gradient(oracle, [hidden], [grad])


@pytest.mark.parametrize("wide", [2**32 + 1, 2**31, np.uint64(2**63 + 1), 3])
def test_a_target_that_is_no_word_gives_nan_however_wide(wide):
    hidden, table = np.ones((3, 1), "f"), np.zeros((4, 1), "f")
    targets = np.array([wide, 1, 1 if isinstance(wide, np.uint64) else 1 - 2**32], type(wide))
    losses = heads.linear_cross_entropy(hidden, table, targets, reduction="none", vocab_size=3)
    np.testing.assert_allclose(losses, [np.nan, np.log(3), np.log(3) * (targets[2] > 0)], 1e-6)
    stats = heads.token_stats(hidden, table, targets, vocab_size=3)
    assert np.isnan(stats.log_prob[0]) and stats.entropy[0] == pytest.approx(np.log(3))


def test_the_teacher_is_constant():
    (hidden, table, *_), teacher = layer(), layer(1)[:2]
    grads = jax.jit(jax.grad(heads.linear_kl, (2, 3)))(hidden, table, *teacher)
    assert not any(np.any(grad) for grad in grads)


def test_second_derivatives_are_true():
    hidden, table, bias, targets, weights = layer()

    def squared_gradient(gradient, hidden, table, weights):
        return (gradient(hidden, table, bias, targets, weights)[1][1] ** 2).sum()

    with small_tiles.tiles(small_tiles.CPU):
        ours = jax.grad(functools.partial(squared_gradient, loss_and_grads), (0, 1, 2))
        grads = jax.jit(ours)(hidden, table, weights)
    oracle = functools.partial(squared_gradient, exact_loss_and_grads)
    assert_gradient(oracle, (hidden, table, weights), grads)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"reduction": "avg"}, "reduction must be"),
        ({"layout": "VD"}, "layout must be"),
        ({"layout": "dv"}, "Is its layout 'vd'"),
        ({"soft_cap": 0}, "soft_cap must be above 0"),
        ({"temperature": 0.0}, "temperature must be above 0"),
        ({"temperature": np.ones(2)}, "temperature must be one number"),
        ({"z_loss": np.nan}, "z_loss must be at least 0"),
        ({"label_smoothing": 1.5}, "label_smoothing must be from 0 to 1"),
        ({"vocab_size": ROWS + 1}, "vocab_size must be from 1"),
        ({"vocab_size": 0}, "vocab_size must be from 1"),
        ({"vocab_size": 3.5}, "vocab_size must be integers"),
        ({"vocab_axis": "model"}, "vocab_axis is 'model'"),
        ({"bias": np.zeros(WORDS, "f")}, "bias must have shape"),
        ({"weights": np.ones(BATCH[1], "f")}, "weights must have the shape"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    hidden, table, _, targets, _ = layer()
    with pytest.raises(ValueError, match=message):
        heads.linear_cross_entropy(hidden, table, targets, **mistake)


def test_tables_of_different_sizes_need_a_vocab_size():
    (hidden, table, *_), (theirs, their_table, *_) = layer(), layer(1)
    arrays = hidden, table, theirs, their_table[:-1]
    with pytest.raises(ValueError, match="give vocab_size"):
        heads.linear_kl(*arrays)
    assert_close(*(m.linear_kl(*arrays, vocab_size=WORDS) for m in (heads, exact_cases)))


def test_the_real_tiles_give_the_same_numbers():
    """At a size where the table is several chunks, and the masked tokens are worth skipping."""
    rng, tokens, words = np.random.default_rng(0), 2300, 60_001
    hidden, table, bias = (
        rng.standard_normal(shape, "f") for shape in [(tokens, 2), (words, 2), words]
    )
    targets = np.where(rng.random(tokens) < 0.28, rng.integers(words, size=tokens), -1)
    targets[:2], ones = (0, words - 1), np.ones(tokens, "f")
    live, wide_table = np.flatnonzero(targets >= 0), np.float64(table)
    total, by_hidden, by_table = 0, np.zeros(hidden.shape), np.zeros(table.shape)
    for token in live:
        by_logits = special.softmax(wide_table @ hidden[token] + bias)
        total -= np.log(by_logits[targets[token]])
        by_logits[targets[token]] -= 1
        by_hidden[token] = by_logits @ wide_table
        by_table += np.outer(by_logits, hidden[token])
    expected = [x / len(live) for x in (total, by_hidden, by_table)]
    for limits in (tiling.CPU, tiling.ACCELERATOR):
        with small_tiles.tiles(limits._replace(worth_skipping=2**30, narrow=0)):
            loss, grads = loss_and_grads(hidden, table, bias, np.int32(targets), ones)
        assert relative_errors((loss, *grads[:2]), expected).max() < 1e-5, limits
