import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from softmax_lab import optim
from softmax_lab.optim import rowwise

SIZE, WIDTH = 11, 3

embedding_grad, apply_updates = jax.jit(optim.embedding_grad), jax.jit(optim.apply_updates)


@pytest.fixture(params=["at once", "in chunks"])
def either_form(request, monkeypatch):
    if request.param == "in chunks":
        monkeypatch.setattr(rowwise, "CPU_CHUNK", 3 * WIDTH)


def draw(rng, count=7):
    """Gradients with repeated ids and padding, and their dense twin made by NumPy."""
    ids = rng.integers(-1, SIZE // 2 + 2, count)
    rows, other = rng.normal(size=(count, WIDTH)), rng.normal(size=4)
    table = np.zeros((SIZE, WIDTH))
    np.add.at(table, ids[ids >= 0], rows[ids >= 0])
    dense = {"table": np.float32(table), "other": np.float32(other)}
    return dense | {"table": embedding_grad(table, ids, rows)}, dense


def start():
    return {"table": jnp.arange(33.0).reshape(SIZE, WIDTH) / 7, "other": jnp.ones(4)}


def assert_close(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 2e-5, 2e-6), actual, expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda library: library.sgd(0.3),
        lambda library: library.sgd(optax.linear_schedule(1.0, 0.1, 3)),
        lambda library: library.sgd(0.3, momentum=0.9),
        lambda library: library.adagrad(0.3),
        lambda library: library.chain(library.clip_by_global_norm(0.5), library.adagrad(0.3)),
        lambda library: library.chain(library.clip_by_global_norm(50.0), library.sgd(0.3)),
    ],
)
def test_sparse_steps_equal_optax_on_dense_gradients(make, either_form):
    rng = np.random.default_rng(0)
    ours, theirs, params, expected = make(optim), make(optax), start(), start()
    state, their_state, update = ours.init(params), theirs.init(params), jax.jit(ours.update)
    for _ in range(4):
        sparse, dense = draw(rng)
        updates, state = update(sparse, state, params)
        params = apply_updates(params, updates)
        updates, their_state = theirs.update(dense, their_state)
        expected = optax.apply_updates(expected, updates)
    assert_close(params, expected)


def test_lazy_adam_is_adam_on_named_rows_and_leaves_the_others_bit_identical(either_form):
    rng, optimizer, params = np.random.default_rng(1), optim.lazy_adam(0.1), start()
    state, update = optimizer.init(params), jax.jit(optimizer.update)
    expected, mean, square = np.array(params["table"], float), *np.zeros((2, SIZE, WIDTH))
    for step in range(1, 6):
        sparse, dense = draw(rng, count=4)
        grad, before = np.array(dense["table"], float), np.array(params["table"])
        named = grad.any(axis=1)
        mean[named] = 0.9 * mean[named] + 0.1 * grad[named]
        square[named] = 0.999 * square[named] + 0.001 * grad[named] ** 2
        direction = mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
        expected[named] -= 0.1 * direction[named]

        updates, state = update(sparse, state, params)
        params = apply_updates(params, updates)
        np.testing.assert_array_equal(np.array(params["table"])[~named], before[~named])
    np.testing.assert_allclose(params["table"], expected, atol=2e-5)


@pytest.mark.parametrize("count", [1, 9, 40])
def test_arithmetic_on_rows_equals_dense_arithmetic(count):
    rng = np.random.default_rng(count)
    (a, dense_a), (b, dense_b) = draw(rng, count), draw(rng)
    total = jax.tree.map(np.add, dense_a, dense_b)

    @jax.jit
    def arithmetic(a, b, dense_a, dense_b):
        sums = [optim.add(*pair) for pair in [(a, b), (a, dense_b), (dense_a, b)]]
        assert isinstance(sums[0]["table"], optim.RowGrad)
        return optim.to_dense(sums), optim.to_dense(optim.scale(a, 0.5)), optim.global_norm(a)

    sums, half, norm = arithmetic(a, b, dense_a, dense_b)
    assert_close(sums, [total] * 3)
    assert_close(half, jax.tree.map(lambda x: x / 2, dense_a))
    assert_close(norm, np.sqrt(sum(np.sum(x**2) for x in dense_a.values())))


def test_repeated_bfloat16_rows_are_summed_in_float32():
    grad = optim.embedding_grad(
        np.zeros((2, 1)), np.zeros(999, int), jnp.ones((999, 1), "bfloat16")
    )
    assert optim.to_dense(grad)[0, 0] == 999


def test_mismatched_shapes_are_refused():
    with pytest.raises(ValueError, match="cotangent"):
        optim.embedding_grad(np.zeros((5, 2)), np.zeros(3, int), np.zeros((3, 4)))
    grad = optim.embedding_grad(np.zeros((5, 2)), np.zeros(3, int), np.zeros((3, 2)))
    with pytest.raises(ValueError, match="5 rows"):
        optim.apply_updates(np.zeros((6, 2)), grad)
