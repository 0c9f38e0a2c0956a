"""What is particular to one head, and the variants that the contract suite leaves out."""

import jax
import jax.numpy as jnp
import jaxtyping
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from scipy import special

from softmax_lab import heads
from softmax_lab.heads import self_normalized
from softmax_lab.heads.kernels import streaming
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
from tests.heads.small_tiles import small_tiles  # noqa: F401


@pytest.mark.parametrize(
    ("spec", "size", "tokens"),
    [
        ("differentiated(cutoffs=(3, 11), project=True)", 29, 5),
        ("class_based(classes=frequency)", 53, 19),
        ("class_based(classes=random, num_classes=1)", 7, 1),
        ("class_based(classes=equal_size, num_classes=7)", 7, 2),
        ("tree(kind=balanced)", 43, 3),
        ("tree", 2, 1),
        ("tree", 3, 5),
        ("adaptive(cutoffs=(1,))", 2, 1),
        ("target_sampling(num_samples=3)", 211, 11),
        ("sampled(num_samples=50)", 2, 3),
    ],
)
@pytest.mark.thinned(2)
def test_variants_and_odd_sizes_match_the_oracle(spec, size, tokens):
    head, oracle, params, hidden, targets, weights = cases.case(spec, size, tokens, seed=size)
    loss, grads = loss_and_grads(head, params, hidden, targets, weights)
    assert_close(loss, oracle.loss(params, hidden, targets, weights, KEY))
    assert_gradient(
        lambda p, h: oracle.loss(p, h, targets, weights, KEY), (params, hidden), grads[:2]
    )
    assert_close(head.log_softmax(params, hidden), oracle.log_softmax(params, hidden))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
def test_linear_cross_entropy_equals_optax_over_several_batch_axes(dtype):
    rng = np.random.default_rng(0)
    hidden, table = rng.normal(size=(3, 7, 8)).astype(dtype), np.float32(rng.normal(size=(19, 8)))
    targets = rng.integers(19, size=(3, 7))

    def plain(hidden, table):
        logits = hidden.astype(jnp.float32) @ table.T
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()

    ours = jax.value_and_grad(lambda *both: heads.linear_cross_entropy(*both, targets), (0, 1))
    expected = jax.jit(jax.value_and_grad(plain, (0, 1)))(hidden, table)
    assert_close(jax.jit(ours)(hidden, table), expected, 2e-5 if dtype == jnp.float32 else 5e-4)


def test_the_bfloat16_error_does_not_grow_with_the_number_of_tiles():
    head, _, params, hidden, *_ = case_of("full")

    def error(copies):
        many = np.tile(hidden[:16].astype(jnp.bfloat16), (copies, 1))
        targets = np.tile(np.arange(16), copies)
        rough, exact = (
            np.asarray(head.value_and_sparse_grad(params, h, targets)[1][0]["embedding"])
            for h in (many, np.float32(many))
        )
        return np.linalg.norm(rough - exact) / np.linalg.norm(exact)

    assert 0 < error(512) < 1.5 * error(1)


def test_an_unused_cluster_or_class_has_a_gradient_of_exactly_zero():
    for name in ("adaptive", "class_based"):
        head, oracle, params, hidden, _, weights = case_of(name)
        targets = np.full(TOKENS, oracle.counts.argmax(), np.int32)
        grads = loss_and_grads(head, params, hidden, targets, weights)[1][0]
        if name == "adaptive":
            unused = [grads["tail_1"], grads["tail_2"]]
        else:
            unused = [
                np.asarray(x)[np.asarray(head.row_classes) > 0] for x in grads["words"].values()
            ]
        assert not any(np.any(leaf) for leaf in jax.tree.leaves(unused))


@pytest.mark.parametrize("name", ["sampled", "target_sampling"])
def test_with_many_samples_the_loss_nears_the_exact_one_also_on_the_likeliest_word(name):
    _, oracle, params, hidden, *_ = case_of("full")
    log_p = oracle.log_softmax(params, 3 * hidden)
    head = heads.make(name, counts=oracle.counts, dim=DIM, num_samples=50_000)
    loss = head.loss(params, 3 * hidden, log_p.argmax(axis=1), key=KEY)
    assert loss == pytest.approx(-log_p.max(axis=1).mean(), abs=0.02)


def test_infrequent_normalization_takes_each_token_equally_often_and_a_steady_number():
    live, keys = np.arange(50) % 5 > 0, jax.random.split(KEY, 2000)
    choose = jax.jit(jax.vmap(self_normalized.fraction_of, (None, None, 0)), static_argnums=1)
    chosen = np.asarray(choose(live, 0.1, keys))
    assert set(chosen.sum(axis=1)) == {4}
    np.testing.assert_allclose(chosen.mean(axis=0), 0.1 * live, atol=0.03)


@pytest.mark.parametrize("name", ["adaptive", "tree", "class_based", "differentiated"])
def test_shuffling_ids_with_their_counts_gives_the_same_model(name):
    head, _, params, hidden, _, _ = case_of(name)
    counts, order = np.arange(SIZE, 0, -1) ** 2, np.random.default_rng(0).permutation(SIZE)
    plain, shuffled = (heads.make(head.spec, counts=c, dim=DIM) for c in (counts, counts[order]))
    if name == "class_based":  # Rows within a class go by id.
        rows = np.asarray(plain.rows)[order[np.asarray(shuffled.ids)]]
        own = params | {"words": {key: x[rows] for key, x in params["words"].items()}}
    else:
        own = params
    assert_close(
        shuffled.log_softmax(own, hidden), np.asarray(plain.log_softmax(params, hidden))[:, order]
    )


@pytest.mark.parametrize("name", ["tree", "cnn", "char_lstm"])
def test_a_head_with_loops_of_its_own_works_inside_the_users_shard_map(name):
    """One device has a single token, so its loops end before the other's."""
    head, _, params, hidden, targets, weights = case_of(name)
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    batches = [
        (hidden, own, weights) for own in (targets, np.r_[targets[0], -np.ones_like(targets[1:])])
    ]

    def mean_loss(head, params, *batch):
        return jax.lax.pmean(head.loss(params, *batch, KEY), "data")

    specs = PartitionSpec(), PartitionSpec(), *[PartitionSpec("data")] * 3
    step = jax.shard_map(jax.grad(mean_loss, 1), mesh=mesh, in_specs=specs, out_specs=specs[0])
    grads = jax.jit(step)(
        jax.device_get(head), params, *map(np.concatenate, zip(*batches, strict=True))
    )
    each = [jax.device_get(loss_and_grads(head, params, *batch)[1][0]) for batch in batches]
    assert_close(grads, jax.tree.map(lambda a, b: (a + b) / 2, *each))


@pytest.mark.parametrize("name", ["tree", "char_lstm", "target_sampling"])
def test_the_loss_exports_with_a_symbolic_batch(name, monkeypatch):
    monkeypatch.setattr(jaxtyping.config, "jaxtyping_disable", True)  # A symbolic size is no int.
    head, oracle, params, *batch = case_of(name)
    (tokens,) = jax.export.symbolic_shape("tokens")
    types = [jax.ShapeDtypeStruct((tokens, *x.shape[1:]), x.dtype) for x in batch]
    exported = jax.export.export(jax.jit(lambda *batch: head.loss(params, *batch, KEY)))(*types)
    assert_close(exported.call(*batch), oracle.loss(params, *batch, KEY))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("name", ["adaptive", "sampled"])
def test_sharded_inputs_need_no_mesh_in_force(name, axis_type):
    head, oracle, params, *batch = case_of(name)
    batch = [x[:22] for x in batch]
    mesh = jax.make_mesh((2,), ("batch",), (axis_type,), devices=jax.devices("cpu")[:2])
    sharded = jax.device_put(batch, NamedSharding(mesh, PartitionSpec("batch")))
    loss, grads = loss_and_grads(jax.device_get(head), params, *sharded)
    assert_close(loss, oracle.loss(params, *batch, KEY))
    assert_gradient(lambda p: oracle.loss(p, *batch, KEY), [params], grads[0])


def test_top_k_is_exact_when_it_looks_only_into_the_best_groups(monkeypatch):
    monkeypatch.setattr(streaming, "MAX_CHUNK_WORDS", 512)
    head, oracle, params, hidden, *_ = cases.case("full", 1201, 3)
    expected = np.argsort(-oracle.log_softmax(params, hidden))[:, :5]
    np.testing.assert_array_equal(head.top_k(params, hidden, 5)[1], expected)


def test_top_k_pads_where_too_few_words_remain_and_refuses_a_bad_k():
    head, _, params, hidden, *_ = cases.case("full", 3, 1)
    log_probs, ids = head.top_k(params, hidden[0], 3, exclude=np.array([0, 2]))
    assert (list(ids), list(log_probs[1:])) == ([1, -1, -1], [-np.inf] * 2)
    for k in (0, 4, 1.5):
        with pytest.raises(ValueError, match="k must"):
            head.top_k(params, hidden, k)


def test_an_empty_batch_has_loss_zero():
    head, _, params, hidden, targets, _ = case_of("full")
    assert head.loss(params, hidden[:0], targets[:0]) == 0
    assert head.log_prob(params, hidden[:0], targets[:0]).shape == (0,)


def test_a_word_whose_bias_is_minus_infinity_is_left_out():
    head, _, params, hidden, targets, weights = case_of("full")
    banned = np.arange(SIZE) < 20
    targets = np.where(targets < 20, -1, targets)
    results = [
        loss_and_grads(
            head, params | {"bias": np.where(banned, low, params["bias"])}, hidden, targets, weights
        )
        for low in (-np.inf, -1e4)
    ]
    assert_close(*results)


def test_label_smoothing_is_optaxs():
    head, _, params, hidden, targets, weights = cases.case("full(label_smoothing=0.2)")

    def peer(params, hidden):
        labels = optax.smooth_labels(jax.nn.one_hot(targets, SIZE), 0.2)
        logits = hidden @ params["embedding"].T + params["bias"]
        return jnp.average(
            optax.softmax_cross_entropy(logits, labels), weights=weights * (targets >= 0)
        )

    loss, grads = loss_and_grads(head, params, hidden, targets, weights)
    assert_close((loss, grads[:2]), jax.jit(jax.value_and_grad(peer, (0, 1)))(params, hidden))


def test_adaptive_starts_as_the_unigram_model_along_one_direction():
    counts = np.random.default_rng(0).permutation(np.arange(1.0, SIZE + 1) ** 2)
    head = heads.make("adaptive(cutoffs=(5, 17), div_value=2)", counts=counts, dim=DIM)
    found = head.log_softmax(jax.jit(head.init)(KEY), np.full((TOKENS, DIM), DIM**-0.5, "f"))
    ranked = np.asarray(found)[0, np.argsort(-counts)]
    expected = np.log(np.sort(counts)[::-1] / counts.sum())
    assert_close(ranked[:5], expected[:5], 1e-2)
    assert_close(special.logsumexp(ranked[5:17]), special.logsumexp(expected[5:17]), 1e-2)
