"""What every head must do, checked against float64 oracles."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from scipy import special, stats

import softmax_lab
from softmax_lab import heads, optim
from tests.heads import cases
from tests.heads.cases import KEY, SIZE, TOKENS, assert_close, assert_gradient, loss_and_grads
from tests.heads.small_tiles import small_tiles  # noqa: F401


@pytest.fixture(scope="module", params=cases.SPECS, ids=cases.BUILT_IN)
def spec(request):
    """Its scope keeps a head's tests together, and so with the worker that has traced the head."""
    return request.param


@pytest.fixture
def case(spec):
    return cases.case(spec)


def test_loss_and_its_gradients_match_the_oracle(case):
    head, oracle, params, hidden, targets, weights = case
    loss, grads = loss_and_grads(head, params, hidden, targets, weights)
    assert loss.dtype == jnp.float32
    assert_close(loss, oracle.loss(params, hidden, targets, weights, KEY))
    assert_close(head.loss(params, hidden, targets, weights, KEY), loss)
    assert_gradient(
        lambda p, h, w: oracle.loss(p, h, targets, w, KEY), (params, hidden, weights), grads
    )


@pytest.mark.thinned(2)
def test_the_sparse_gradient_is_the_dense_one(case):
    head, _, params, hidden, targets, weights = case
    loss, grads = loss_and_grads(head, params, hidden, targets, weights)
    sparse = head.value_and_sparse_grad(params, hidden, targets, weights, KEY)
    assert_close(jax.jit(optim.to_dense)(sparse), (loss, grads[:2]))
    dense_norm = np.sqrt(sum(np.sum(np.square(leaf)) for leaf in jax.tree.leaves(grads[0])))
    assert_close(jax.jit(optim.global_norm)(sparse[1][0]), dense_norm)


def test_log_softmax_log_prob_and_score_are_one_distribution(case):
    head, oracle, params, hidden, targets, _ = case
    expected, tokens = oracle.log_softmax(params, hidden), np.arange(TOKENS)
    assert_close(special.logsumexp(expected, axis=1), np.zeros(TOKENS), 1e-9)
    assert_close(head.log_softmax(params, hidden), expected)
    assert_close(head.log_prob(params, hidden, targets), expected[tokens, targets] * (targets >= 0))
    ids = np.random.default_rng(0).integers(SIZE, size=(TOKENS, 4))
    offsets = np.asarray(head.score(params, hidden, ids)) - expected[tokens[:, None], ids]
    assert_close(offsets - offsets[:, :1], np.zeros_like(offsets))


@pytest.mark.thinned(3)
def test_log_softmax_log_prob_and_score_have_true_gradients(case):
    head, oracle, params, hidden, targets, _ = case
    rng, tokens = np.random.default_rng(1), np.arange(TOKENS)
    ids = rng.integers(SIZE, size=(TOKENS, 2))
    a, b, c = np.float32(rng.normal(size=(TOKENS, SIZE))), *np.float32(rng.normal(size=(2, TOKENS)))

    def mixed(everything, at_targets, pairs):
        return (a * everything).sum() + b @ at_targets + c @ (pairs[:, 0] - pairs[:, 1])

    def ours(p, h):
        return mixed(head.log_softmax(p, h), head.log_prob(p, h, targets), head.score(p, h, ids))

    def expected(p, h):
        log_p = oracle.log_softmax(p, h)
        return mixed(log_p, log_p[tokens, targets] * (targets >= 0), log_p[tokens[:, None], ids])

    assert_gradient(expected, (params, hidden), jax.jit(jax.grad(ours, (0, 1)))(params, hidden))


def test_top_k_is_exact_and_skips_what_is_excluded(case):
    head, oracle, params, hidden, *_ = case
    expected = oracle.log_softmax(params, hidden)
    exclude = np.c_[np.argsort(-expected)[:, [0, 2, 2]], np.full(TOKENS, -1)]
    np.put_along_axis(expected, exclude[:, :3], -np.inf, axis=1)
    log_probs, ids = head.top_k(params, hidden, 3, exclude)
    np.testing.assert_array_equal(ids, np.argsort(-expected)[:, :3])
    assert_close(log_probs, -np.sort(-expected)[:, :3])


@pytest.mark.thinned(2)
def test_samples_follow_the_tempered_distribution(case):
    head, oracle, params, hidden, *_ = case
    log_p, draws = oracle.log_softmax(params, hidden[:1])[0], 3000
    many = np.repeat(hidden[:1], draws, axis=0)
    for temperature in (1.0, 2.5):
        seen = np.bincount(head.sample(params, many, KEY, temperature), minlength=SIZE)
        p = special.softmax(log_p / temperature)
        assert stats.binom.cdf(seen, draws, p).min() > 1e-5
        assert stats.binom.sf(seen - 1, draws, p).min() > 1e-5
    assert set(np.asarray(head.sample(params, many, KEY, 0.0))) == {log_p.argmax()}


@pytest.mark.parametrize("target", [-100, -1, 2, SIZE])
def test_a_masked_position_changes_nothing(case, target):
    head, _, params, hidden, targets, weights = case
    masked = (targets < 0) | (weights == 0)
    expected = loss_and_grads(head, params, hidden, targets, weights)
    hidden = np.where(masked[:, None], np.nan, hidden)
    targets, weights = np.where(masked, target, targets), np.where(masked, target < 0, weights)
    actual = loss_and_grads(head, params, hidden, targets, weights)
    assert_close((actual[0], actual[1][:2]), (expected[0], expected[1][:2]), 1e-6)
    assert not any(np.asarray(grad)[masked].any() for grad in actual[1][1:])


def test_a_weight_of_zero_has_the_gradient_of_a_tiny_weight(case):
    head, _, params, hidden, targets, weights = case
    if head.spec.startswith(("target_sampling", "infrequent")):
        pytest.skip("what these heads sample depends on which tokens have a weight")
    at_zero, nearby = (
        loss_and_grads(head, params, hidden, targets, np.maximum(weights, np.float32(least)))[1][2]
        for least in (0, 1e-12)
    )
    assert np.all(np.asarray(at_zero)[(weights == 0) & (targets >= 0)] != 0)
    assert ((weights == 0) & (targets >= 0)).any()
    assert_close(at_zero, nearby)


def test_an_all_masked_batch_gives_zeros(case):
    head, _, params, hidden, targets, weights = case
    for batch in [(np.full_like(targets, -1), weights), (targets, 0 * weights)]:
        loss, grads = jax.device_get(loss_and_grads(head, params, hidden, *batch))
        assert not any(map(np.any, jax.tree.leaves((loss, grads[:2]))))


def test_a_target_past_the_vocabulary_gives_nan(case):
    head, _, params, hidden, targets, weights = case
    targets = np.r_[SIZE, targets[1:]].astype(np.int32)
    assert np.isnan(loss_and_grads(head, params, hidden, targets, weights)[0])
    assert list(np.isnan(head.log_prob(params, hidden, targets))) == [True] + [False] * (TOKENS - 1)


def test_an_id_past_32_bits_is_not_taken_for_its_low_bits(case):
    head, _, params, hidden, targets, _ = case
    wide = np.int64([2**32 + 1, 1 - 2**32, *targets[2:]])
    np.testing.assert_array_equal(np.asarray(head.log_prob(params, hidden, wide))[:2], [np.nan, 0])
    scores = np.asarray(head.score(params, hidden, np.stack([wide] * 4, axis=1)))
    np.testing.assert_array_equal(scores[:2, 0], [np.nan, -np.inf])
    ids, expected = (
        head.top_k(params, hidden, 3, np.full((TOKENS, 4), np.int64(n)))[1] for n in (2**32 + 1, -1)
    )
    np.testing.assert_array_equal(ids, expected)


def test_lopsided_batches_drop_no_token(case):
    head, oracle, params, hidden, *_ = case
    order, ones = np.int32(np.argsort(oracle.ranks)), np.ones(TOKENS, np.float32)
    frequent, rare, equal = (np.resize(ids, TOKENS) for ids in (order[:3], order[-9:], order[-1:]))
    for targets in (frequent, rare, equal, np.where(np.arange(TOKENS) == 4, equal, -1)):
        loss, grads = loss_and_grads(head, params, hidden, targets, ones)
        assert_close(loss, oracle.loss(params, hidden, targets, ones, KEY))
        assert_gradient(
            lambda h, targets=targets: oracle.loss(params, h, targets, ones, KEY),
            [hidden],
            grads[1],
        )


def test_every_id_trains(case):
    head, oracle, params, hidden, *_ = case
    ones = np.ones(TOKENS, "f")
    for word in range(SIZE):
        targets = np.where(np.arange(TOKENS) == 0, word, -1).astype(np.int32)
        loss, (grads, by_hidden, _) = loss_and_grads(head, params, hidden, targets, ones)
        assert_close(loss, oracle.loss(params, hidden[:1], targets[:1], ones[:1], KEY))
        assert np.any(np.asarray(by_hidden)[0]) and any(
            map(np.any, jax.device_get(jax.tree.leaves(grads)))
        )


def test_huge_logits_give_finite_log_probabilities_of_at_most_zero(case):
    head, oracle, params, hidden, targets, weights = case
    hidden = 60 * hidden
    expected = oracle.log_softmax(params, hidden)
    for own in (np.int32(expected.argmax(axis=1)), np.int32(expected.argmin(axis=1))):
        log_probs = np.asarray(head.log_prob(params, hidden, own))
        assert_close(log_probs, expected[np.arange(TOKENS), own], 3e-4)
        assert log_probs.max() <= 0
    assert_close(head.log_softmax(params, hidden), expected, 3e-4)
    assert np.max(head.log_softmax(params, hidden)) <= 0
    results = loss_and_grads(head, params, hidden, targets, weights)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(results))


@pytest.mark.thinned(2)
def test_bfloat16_gives_a_float32_loss_and_close_gradients(case):
    head, _, params, hidden, targets, weights = case
    hidden = hidden.astype(jnp.bfloat16)
    loss, grads = head.value_and_sparse_grad(params, hidden, targets, weights, KEY)
    expected, expected_grads = loss_and_grads(head, params, np.float32(hidden), targets, weights)
    assert (loss.dtype, grads[1].dtype) == (jnp.float32, jnp.bfloat16)
    assert_close((loss, jax.jit(optim.to_dense)(grads)), (expected, expected_grads[:2]), 2e-2)


def predictions(head, params, hidden, targets, ids):
    return (
        head.log_prob(params, hidden, targets),
        head.log_softmax(params, hidden),
        head.score(params, hidden, ids),
    )


@pytest.mark.thinned(3)
def test_vmap_equals_a_loop(case):
    """The heads that predict alike share a program, since their arrays are its arguments."""
    head, _, params, hidden, targets, weights = case
    others = -hidden, np.roll(targets, 1) // 3, weights[::-1]
    ids = np.random.default_rng(0).integers(SIZE, size=(2, TOKENS, 4))
    for function, first, second in [
        (loss_and_grads, (hidden, targets, weights), others),
        (predictions, (hidden, targets, ids[0]), (*others[:2], ids[1])),
    ]:
        batches = map(np.stack, zip(first, second, strict=True))
        mapped = jax.jit(jax.vmap(function, (None, None, 0, 0, 0)))(head, params, *batches)
        looped = jax.device_get([function(head, params, *batch) for batch in (first, second)])
        assert_close(mapped, jax.tree.map(lambda *both: np.stack(both), *looped))


@pytest.mark.thinned(2)
def test_a_batch_on_two_devices_gives_what_one_device_does(case):
    head, _, params, hidden, targets, weights = case
    batch = np.r_[hidden, hidden[:1]], np.int32([*targets, -1]), np.float32([*weights, 1])
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    batch = jax.device_put(batch, NamedSharding(mesh, PartitionSpec("data")))
    with jax.set_mesh(mesh):
        loss, (grads, by_hidden, _) = loss_and_grads(jax.device_get(head), params, *batch)
    expected, expected_grads = loss_and_grads(head, params, hidden, targets, weights)
    assert_close((loss, grads, np.asarray(by_hidden)[:-1]), (expected, *expected_grads[:2]))


def test_a_saved_head_comes_back_whole(case, tmp_path):
    head, _, params, hidden, targets, _ = case
    softmax_lab.save_head(tmp_path / "head", head, params)
    loaded = softmax_lab.load_head(tmp_path / "head")
    assert jax.tree.structure(loaded) == jax.tree.structure((head, params))
    assert_close(loaded, (head, params), 0)
    assert_close(
        loaded[0].log_prob(loaded[1], hidden, targets), head.log_prob(params, hidden, targets)
    )


def test_the_filled_in_call_string_builds_the_same_head(case):
    head, oracle, *_ = case
    again = heads.make(head.spec, counts=oracle.counts, dim=head.dim, words=oracle.words)
    assert "None" not in head.spec
    assert jax.tree.structure(again) == jax.tree.structure(head)
    jax.tree.map(np.testing.assert_array_equal, again, head)


def test_misshapen_inputs_are_refused_by_name(case):
    head, _, params, hidden, targets, weights = case
    for name, batch in [
        ("hidden", (hidden[:, 1:], targets, weights)),
        ("targets", (hidden, targets[1:], weights)),
        ("targets", (hidden, np.float32(targets), weights)),
        ("weights", (hidden, targets, weights[1:])),
    ]:
        with pytest.raises(ValueError, match=name):
            head.loss(params, *batch, KEY)
    leaves, tree = jax.tree.flatten(params)
    for i, leaf in enumerate(leaves):
        short = tree.unflatten([*leaves[:i], leaf[:-1], *leaves[i + 1 :]])
        with pytest.raises(ValueError, match=r"params\[.* must have shape"):
            head.log_prob(short, hidden, targets)
    if head.stochastic:
        with pytest.raises(ValueError, match="needs a key"):
            head.loss(params, hidden, targets)
