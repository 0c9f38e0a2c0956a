"""The heads where float32 and bfloat16 run out: confident tokens, −∞, huge shifts and junk.

The shapes are the contract's, so that few of these tests compile anything.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats

from softmax_lab import heads, optim
from tests.heads import cases
from tests.heads.cases import (
    DIM,
    KEY,
    SIZE,
    TOKENS,
    assert_close,
    assert_gradient,
    case_of,
    loss_and_grads,
)
from tests.heads.oracles import float64
from tests.heads.small_tiles import small_tiles  # noqa: F401

SAMPLED = ["sampled", "target_sampling", "nce", "negative_sampling", "blackout"]
LIKE_FULL = [*SAMPLED, "self_normalized", "infrequent_normalization"]
ONES = np.ones(TOKENS, np.float32)

to_dense = jax.jit(optim.to_dense)


def bfloat16(tree):
    return jax.tree.map(lambda leaf: np.asarray(leaf).astype(jnp.bfloat16), tree)


def float32(tree):
    return jax.tree.map(np.float32, tree)


def rounded(tree):
    return float64(bfloat16(tree))


def error(actual, exact):
    return np.linalg.norm(float64(actual) - exact)


def layers(head, params):
    """Each linear layer that gives logits: its parameters, its table's key and its slice of h."""
    if "block_0" in params:
        edges = np.cumsum([0, *head.widths])
        return [(params[f"block_{i}"], "embedding", slice(*edges[i : i + 2])) for i in range(3)]
    if "words" in params:
        return [(params[level], "embedding", slice(DIM)) for level in ("classes", "words")]
    return [(params, "nodes" if "nodes" in params else "embedding", slice(DIM))]


def with_biases(params, change):
    """The parameters with `change(bias)` for each bias that adds to a logit."""

    def changed(path, leaf):
        keys = [entry.key for entry in path]
        is_inner = keys[0] in ("start", "gates")
        return np.float32(change(leaf)) if keys[-1] == "bias" and not is_inner else leaf

    return jax.tree.map_with_path(changed, params)


def confident_batches(oracle, params, hidden, ranks=range(SIZE)):
    """Similar tokens whose target is their likeliest word, with losses of 0.1, 1e-3 and 1e-5.

    The target's frequency rank is in the range `ranks`.
    """
    best = oracle.log_softmax(params, 4 * hidden)
    allowed = np.isin(oracle.ranks[best.argmax(axis=1)], ranks)
    token = np.where(allowed, best.max(axis=1), -np.inf).argmax()
    targets = np.full(TOKENS, best[token].argmax(), np.int32)
    scaled = [rounded(scale * (hidden[token] + 0.02 * hidden)) for scale in np.geomspace(1, 60, 25)]
    losses = np.array([oracle.loss(params, own, targets, ONES, KEY) for own in scaled])
    distances = np.abs(np.log(np.abs(losses[:, None]) + 1e-30) - np.log([1e-1, 1e-3, 1e-5]))
    return [(scaled[i], targets) for i in np.unique(distances.argmin(axis=0))]


def logit_gradients(oracle, params, bias, hidden, targets):
    """`[tokens, rows]`, by central differences in a bias of the float64 parameters."""
    columns = []
    for row, value in enumerate(bias.copy()):
        ends = []
        for step in (1e-3, -1e-3):
            bias[row] = value + step
            ends.append(oracle.token_losses(params, hidden, targets, KEY))
        bias[row] = value
        columns.append((ends[0] - ends[1]) / 2e-3)
    return np.stack(columns, axis=1) / len(targets)


@pytest.mark.parametrize("name", [*LIKE_FULL, "class_based", "tree", "differentiated"])
def test_bfloat16_gradients_are_within_twice_the_plain_error_at_every_confidence(name):
    """Plain code rounds each logit's gradient to bfloat16, and then each product with those."""
    head, oracle, params, vectors, *_ = case_of(name)
    params = rounded(params)
    for hidden, targets in confident_batches(oracle, params, vectors):
        mixed = head.value_and_sparse_grad(float32(params), bfloat16(hidden), targets, ONES, KEY)
        ours = [to_dense(mixed)[1]]
        if name in ("sampled", "infrequent_normalization", "tree"):  # They gather rows themselves.
            ours.append(loss_and_grads(head, *bfloat16((params, hidden)), targets, ONES)[1][:2])
        exact_hidden, plain_hidden = np.zeros((2, TOKENS, DIM))
        for i, (layer, key, columns) in enumerate(layers(head, params)):
            by_logits = logit_gradients(oracle, params, layer["bias"], hidden, targets)
            exact, plain = (x.T @ hidden[:, columns] for x in (by_logits, rounded(by_logits)))
            for grads, _ in ours:
                found = layers(head, grads)[i][0][key]
                assert error(found, exact) <= 2 * error(rounded(plain), exact) + 1e-9
            exact_hidden[:, columns] += by_logits @ layer[key]
            plain_hidden[:, columns] += rounded(rounded(by_logits) @ layer[key])
        for _, found in ours:
            assert error(found, exact_hidden) <= 2 * error(rounded(plain_hidden), exact_hidden)


def test_adaptives_bfloat16_gradients_are_within_twice_optaxs_error():
    head, oracle, params, hidden, *_ = case_of("adaptive")
    params, ranks = rounded(params), oracle.ranks

    @jax.jit
    def plain(params, hidden, rank):
        def loss(params, hidden):
            def term(features, table, row):
                logits = jnp.matmul(features, table.T).astype(jnp.float32)
                labels = jnp.full(TOKENS, jnp.clip(row, 0, len(table) - 1))
                return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

            total = term(hidden, params["head"], jnp.minimum(rank, 5) + (rank >= 17))
            for tail, start, stop in [(params["tail_1"], 5, 17), (params["tail_2"], 17, SIZE)]:
                within = term(hidden @ tail["projection"].T, tail["embedding"], rank - start)
                total += within * (start <= rank) * (rank < stop)
            return total

        return jax.grad(loss, (0, 1))(params, hidden)

    for band in (range(5), range(5, SIZE)):
        for own, targets in confident_batches(oracle, params, hidden, band):
            assert ranks[targets[0]] in band
            exact = loss_and_grads(head, *float32((params, own)), targets, ONES)[1][:2]
            ours = head.value_and_sparse_grad(float32(params), bfloat16(own), targets, ONES, KEY)[1]
            theirs = plain(*bfloat16((params, own)), ranks[targets[0]])
            for a, b, c in zip(*map(jax.tree.leaves, float64((ours, theirs, exact))), strict=True):
                assert error(a, c) <= 2 * error(b, c)


@pytest.mark.parametrize("name", ["cnn", "char_lstm"])
def test_the_character_heads_keep_a_confident_tokens_bfloat16_gradient(name):
    head, oracle, params, hidden, *_ = case_of(name)
    if name == "char_lstm":  # Its state is bounded, so only large weights make it confident.
        params = params | {"output": jax.tree.map(lambda x: 300 * x, params["output"])}
    hidden = float32(rounded(np.tile(20 * hidden[0], (TOKENS, 1))))
    targets = np.full(TOKENS, oracle.log_softmax(params, hidden[:1]).argmax(), np.int32)
    loss, exact = jax.device_get(loss_and_grads(head, params, hidden, targets, ONES))
    ours = to_dense(head.value_and_sparse_grad(params, bfloat16(hidden), targets, ONES, KEY))[1]
    assert loss < 0.05
    for found, expected in zip(*map(jax.tree.leaves, (ours, exact[:2])), strict=True):
        assert error(found, expected) <= 0.05 * np.linalg.norm(expected) + 1e-7


def assert_predicts(head, params, hidden, targets, expected):
    """Every call that predicts gives these log-probabilities."""
    tokens, ids = np.arange(TOKENS), np.random.default_rng(0).integers(SIZE, size=(TOKENS, 4))
    ids[:, 0] = expected.argmax(axis=1)
    assert_close(head.log_softmax(params, hidden), expected)
    at_targets = np.where(targets < 0, 0, expected[tokens, np.maximum(targets, 0)])
    assert_close(head.log_prob(params, hidden, targets), at_targets)
    scores, listed = np.asarray(head.score(params, hidden, ids)), expected[tokens[:, None], ids]
    assert_close(scores - scores[:, :1], listed - listed[:, :1])
    log_probs, best = head.top_k(params, hidden, 3, np.full((TOKENS, 4), -1))
    assert_close(log_probs, -np.sort(-expected)[:, :3])
    assert_close(np.take_along_axis(expected, np.asarray(best), axis=1), log_probs)
    draws = head.sample(params, np.repeat(hidden[:1], 3000, 0), jax.random.key(8), 1.0)
    seen = np.bincount(draws, minlength=SIZE)
    assert stats.binom.cdf(seen, 3000, np.exp(expected[0])).min() > 1e-5
    assert stats.binom.sf(seen - 1, 3000, np.exp(expected[0])).min() > 1e-5


def banning(name):
    """A case with biases of −∞, whose batch has no target that they rule out."""
    head, oracle, params, hidden, targets, weights = case_of(name)

    def ban(bias):
        rows = np.arange(len(bias))
        if name == "tree":  # Whole subtrees, on either side.
            return np.select([rows == 2, rows % 9 == 5], [np.inf, -np.inf], bias)
        if name == "char_lstm":
            return np.where(np.isin(rows, list(b"3a")), -np.inf, bias)
        # The first rows, which masked positions read, are a whole class or block.
        return np.where((rows < (5 if len(bias) != 6 else 0)) | (rows % 4 == 0), -np.inf, bias)

    params = with_biases(params, ban)
    if name == "class_based":
        params["classes"]["bias"] = np.float32([0, 0, 0, -np.inf, 0, 0])
        params["words"]["bias"][np.asarray(head.row_classes) == 1] = -np.inf
    possible = oracle.log_softmax(params, hidden)[0] > -np.inf
    assert 3 < possible.sum() < SIZE
    targets = np.where(possible[targets], targets, -100).astype(np.int32)
    return cases.Case(head, oracle, params, hidden, targets, weights), possible


@pytest.mark.parametrize("name", [*LIKE_FULL, "class_based", "tree", "differentiated", "char_lstm"])
def test_a_bias_of_minus_infinity_rules_words_out_of_the_loss(name):
    (head, oracle, params, hidden, targets, weights), possible = banning(name)
    loss, grads = loss_and_grads(head, params, hidden, targets, weights)
    with np.errstate(invalid="ignore"):  # The oracle also works on the masked positions.
        assert_close(loss, oracle.loss(params, hidden, targets, weights, KEY))
        assert_gradient(
            lambda p, h: oracle.loss(p, h, targets, weights, KEY), (params, hidden), grads[:2]
        )
    sparse = head.value_and_sparse_grad(params, hidden, targets, weights, KEY)
    assert_close(to_dense(sparse), (loss, grads[:2]))
    targets = np.int32([possible.argmin(), *targets[1:]])
    assert loss_and_grads(head, params, hidden, targets, weights)[0] == np.inf


@pytest.mark.parametrize(
    "name", ["negative_sampling", "class_based", "tree", "differentiated", "char_lstm"]
)
def test_a_bias_of_minus_infinity_rules_words_out_of_every_prediction(name):
    (head, oracle, params, hidden, targets, _), _ = banning(name)
    expected = oracle.log_softmax(params, hidden)
    assert_close(np.exp(expected).sum(axis=1), ONES)
    assert_predicts(head, params, hidden, targets, expected)


def test_char_lstm_sums_to_one_where_biases_rule_out_every_continuation():
    head, _, params, hidden, *_ = case_of("char_lstm")
    params = with_biases(params, lambda bias: np.where(np.arange(256) == 0, bias, -np.inf))
    assert_close(np.exp(head.log_softmax(params, hidden)).sum(axis=1), ONES)


def test_a_target_with_no_possible_rival_has_loss_zero():
    for name in ("sampled", "target_sampling", "blackout"):
        head, _, params, hidden, targets, weights = case_of(name)
        params = with_biases(params, lambda bias: np.where(np.arange(SIZE) == 9, bias, -np.inf))
        results = loss_and_grads(
            head, params, hidden, np.minimum(targets, 0) + 9 * (targets >= 0), weights
        )
        assert not any(np.any(leaf) for leaf in jax.tree.leaves(results))


@pytest.mark.parametrize("name", SAMPLED)
def test_junk_in_the_rows_of_words_that_are_ruled_out_changes_no_sampled_loss(name):
    (head, _, params, *batch), possible = banning(name)
    junk = params | {"embedding": np.where(possible[:, None], params["embedding"], np.nan)}
    assert_close(loss_and_grads(head, junk, *batch), loss_and_grads(head, params, *batch), 0)


def shifted(name, where, shift):
    """Parameters and hidden states whose logits all have `shift` added, exactly."""
    _, _, params, hidden, *_ = case_of(name)
    if where == "bias":  # Near 1e8, float32 has only multiples of 8.
        return with_biases(params, lambda bias: 8 * (bias > 0.8) + shift), hidden

    def first_column(path, leaf):
        value = {"bias": 0, "projection": 1}.get(path[-1].key, shift)
        return np.float32(value * (np.arange(leaf.shape[-1]) == 0) + 0 * leaf)

    return jax.tree.map_with_path(first_column, params), np.ones_like(hidden)


@pytest.mark.parametrize("shift", [1e8, -1e8])
@pytest.mark.parametrize(
    ("name", "where"),
    [
        *((name, "table") for name in ("adaptive", "differentiated", "class_based")),
        *((name, "bias") for name in ("char_lstm", "differentiated", "class_based")),
        *((n, w) for n in ("sampled", "target_sampling", "blackout") for w in ("table", "bias")),
        ("negative_sampling", "bias"),
    ],
)
def test_a_shift_of_all_logits_changes_nothing(name, where, shift):
    head, oracle, _, _, targets, weights = case_of(name)
    plain, (params, hidden) = shifted(name, where, 0), shifted(name, where, shift)
    if name != "negative_sampling":  # Its loss does depend on the shift.
        loss, (grads, by_hidden, _) = loss_and_grads(head, params, hidden, targets, weights)
        expected, expected_by_hidden, _ = loss_and_grads(head, *plain, targets, weights)[1]
        assert_close(loss, oracle.loss(*plain, targets, weights, KEY))
        if where == "bias":
            assert_close((grads, by_hidden), (expected, expected_by_hidden))
        else:  # The gradients that pass back through such a table are differences of huge terms.
            for (path, found), wanted in zip(
                jax.tree.leaves_with_path(grads), jax.tree.leaves(expected), strict=True
            ):
                assert path[-1].key == "projection" or np.allclose(found, wanted, atol=2e-5)
    if name not in ("sampled", "target_sampling", "blackout"):  # They predict as `full` does.
        assert_predicts(head, params, hidden, targets, oracle.log_softmax(*plain))


def test_two_equal_logits_of_1e8_give_ln_2():
    head = heads.make("target_sampling(num_samples=2)", counts=np.ones(3), dim=1)
    params = {"embedding": np.zeros((3, 1), "f"), "bias": np.float32([-np.inf, 1e8, 1e8])}
    loss, grads = loss_and_grads(head, params, np.ones((2, 1), "f"), np.array([1, -100]), ONES[:2])
    assert_close((loss, grads[0]["bias"]), (np.log(2), np.array([0, -0.5, 0.5])))


def test_rows_past_the_vocabulary_may_hold_junk():
    head, _, params, *batch = case_of("blackout")
    padded = {key: np.concatenate([x, np.nan * x[:3]]) for key, x in params.items()}
    loss, (grads, *rest) = loss_and_grads(head, padded, *batch)
    assert not any(np.any(grad[SIZE:]) for grad in jax.device_get(grads).values())
    grads = {key: np.asarray(grad)[:SIZE] for key, grad in grads.items()}
    assert_close((loss, (grads, *rest)), loss_and_grads(head, params, *batch))


@pytest.mark.parametrize("name", ["full", "adaptive", "class_based", "tree"])
def test_float64_inputs_give_a_float64_loss(name):
    head, oracle, params, hidden, targets, weights = case_of(name)
    params, hidden, weights = float64((params, hidden, weights))
    with jax.enable_x64():
        loss, (_, by_hidden, _) = loss_and_grads(head, params, hidden, targets, weights)
    assert loss.dtype == by_hidden.dtype == np.float64
    assert_close(loss, oracle.loss(params, hidden, targets, weights, KEY), 1e-12)
