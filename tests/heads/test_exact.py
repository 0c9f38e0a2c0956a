"""The exact losses and `token_stats` against float64, under every schedule."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import special

from softmax_lab import heads
from softmax_lab.heads.fused import sums
from softmax_lab.heads.kernels import tiling
from tests.heads import exact_cases, small_tiles
from tests.heads.cases import assert_close, assert_gradient
from tests.heads.exact_cases import BATCH, DIM, ROWS, WORDS, layer
from tests.heads.oracles import float64


@pytest.fixture(params=small_tiles.SCHEDULES)
def schedule(request):
    with small_tiles.tiles(*small_tiles.SCHEDULES[request.param]):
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
    if has_teacher := name in ("linear_kl", "linear_jsd"):
        options |= {"weights": weights} | ({"beta": 0.3} if name == "linear_jsd" else {})
        fixed |= {"reverse": True} if name == "linear_kl" else {}
        fixed |= {"teacher_layout": "dv", "teacher_soft_cap": 4.0, "teacher_bias": teacher_bias}
    if name == "token_stats" and seed % 2 == 0:  # Three ids a position, with gaps and repeats.
        targets = np.stack([targets, layer(seed + 1)[3], targets[:, :1] + 0 * targets], axis=-1)
        targets[0, :2] = -1
    # Seed 0 takes every option, and the others about half of them.
    options, fixed = (
        {k: v for k, v in own.items() if seed == 0 or rng.random() < 0.5}
        for own in (options, fixed)
    )
    if "vocab_size" in fixed:
        table[WORDS:] = bias[WORDS:] = teacher_table[WORDS:] = np.nan
    if name != "token_stats":
        fixed["reduction"] = ("mean", "none", "sum")[seed % 3]
    if has_teacher:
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
CALLS += [("linear_jsd", seed) for seed in range(3)]


@pytest.mark.parametrize(("name", "seed"), CALLS)
@pytest.mark.thinned(3)
def test_values_and_gradients_match_float64_over_mixes_of_the_options(schedule, name, seed):
    free, fixed = random_call(name, seed)
    in_bfloat16 = (seed + len(schedule)) % 3 == 0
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
    shares = weights * (targets >= 0) / np.sum(np.abs(weights) * (targets >= 0))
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
def test_confident_tokens_lose_no_more_digits_than_with_optax(schedule, dtype):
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
def test_no_token_is_dropped_whatever_share_is_masked(schedule, live):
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
def test_a_shift_of_all_logits_changes_nothing(schedule, through, shift):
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
@pytest.mark.thinned(6)
def test_banned_words_are_as_good_as_absent(schedule, ban):
    hidden, table, bias, targets, _ = layer()
    kept = np.arange(ROWS) >= 21  # More than a whole chunk is banned.
    targets = np.where(targets < 0, -1, targets % 19)
    (theirs, their_table, *_), options = layer(1), {"temperature": 0.5}
    expected = (
        exact_cases.linear_cross_entropy(
            hidden, table[kept], targets, bias=bias[kept], label_smoothing=0.1, **options
        ),
        exact_cases.token_stats(hidden, table[kept], targets, bias=bias[kept], **options)[:3],
        *(
            divergence(hidden, table[kept], theirs, their_table[kept], bias=bias[kept], **options)
            for divergence in (exact_cases.linear_kl, exact_cases.linear_jsd)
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
        heads.linear_jsd(hidden, table, theirs, their_table, teacher_bias=their_bias, **options),
    )
    return sum(map(mixed, results)), results


def test_a_banned_target_has_an_infinite_loss_and_finite_gradients(schedule):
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


def test_a_weight_of_zero_has_its_tokens_loss_as_its_gradient(schedule):
    (hidden, table, _, targets, _), teacher = layer(), layer(1)[:2]
    for name, rest in [("linear_cross_entropy", [targets]), ("linear_jsd", teacher)]:
        loss = functools.partial(getattr(heads, name), hidden, table, *rest, reduction="sum")
        grad = jax.jit(jax.grad(lambda weights, loss=loss: loss(weights=weights)))(np.zeros(BATCH))
        assert_close(grad, getattr(exact_cases, name)(hidden, table, *rest, reduction="none"))


def test_weights_that_cancel_give_a_mean_over_their_magnitudes():
    weights, table = np.float32([0.1, 0.2, -0.3, 0.7, -0.6, -0.1]), np.log([[1], [3]], dtype="f")
    targets = np.int32(weights < 0)
    loss = heads.linear_cross_entropy(np.ones((6, 1), "f"), table, targets, weights=weights)
    assert loss == pytest.approx((np.log(4) - np.log(4 / 3)) / 2)


def test_a_listed_id_that_is_no_word_gives_nan_and_spares_its_neighbours():
    hidden, table = np.ones((3, 1), "f"), np.log([[1], [3]], dtype="f")
    stats = heads.token_stats(hidden, table, np.int32([[2, 1], [-1, 0], [-1, -100]]))
    expected = [[np.nan, np.log(0.75)], [0, np.log(0.25)], [0, 0]]
    np.testing.assert_allclose(stats.log_prob, expected, 1e-6)
    assert stats.argmax.tolist() == [1, 1, -1]


@pytest.mark.parametrize("beta", [0, 1, -0.1, np.nan])
def test_a_mixture_needs_both_sides(beta):
    with pytest.raises(ValueError, match="beta must be above 0 and below 1"):
        heads.linear_jsd(*layer()[:2], *layer(1)[:2], beta=beta)


@pytest.mark.parametrize("budget", [0, 3000, 20_000])
def test_no_budget_changes_the_result(budget):
    hidden, table, bias, targets, weights = layer()

    def loss(hidden, table, bias):
        return heads.linear_cross_entropy(hidden, table, targets, bias, weights, max_memory=budget)

    actual = jax.jit(jax.value_and_grad(loss, (0, 1, 2)))(hidden, table, bias)
    assert_close(actual, exact_loss_and_grads(hidden, table, bias, targets, weights))


def test_the_teacher_is_constant():
    (hidden, table, *_), teacher = layer(), layer(1)[:2]
    grads = jax.jit(jax.grad(heads.linear_kl, (2, 3)))(hidden, table, *teacher)
    assert not any(np.any(grad) for grad in grads)


@pytest.mark.thinned(2)
def test_second_derivatives_are_true(schedule):
    hidden, table, bias, targets, weights = layer()

    def squared_gradient(gradient, hidden, table, weights):
        return (gradient(hidden, table, bias, targets, weights)[1][1] ** 2).sum()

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
        ({"max_memory": -1}, "max_memory must be"),
        ({"max_memory": "1GB"}, "max_memory must be"),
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


@pytest.mark.exhaustive
def test_the_real_tiles_give_the_same_numbers(monkeypatch):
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
    schedules = (tiling.CPU, None), (tiling.ACCELERATOR, "word_chunks"), (tiling.ACCELERATOR, None)
    for platform, schedule in schedules:
        if platform.static_loops and schedule is None:
            # A GPU sums a whole row as a tree. A CPU would add its 60,001 terms one after another.
            monkeypatch.setattr(sums, "_in_one_pass", sums._in_two_passes)
        with small_tiles.tiles(platform._replace(worth_skipping=2**30, narrow=0), schedule):
            loss, grads = loss_and_grads(hidden, table, bias, np.int32(targets), ones)
        assert relative_errors((loss, *grads[:2]), expected).max() < 1e-5, platform
