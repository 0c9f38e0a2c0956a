import jax
import jax.numpy as jnp
import numpy as np
import pytest

import softmax_lab
from softmax_lab import optim
from softmax_lab.optim.microbatches import accumulated
from softmax_lab.tasks.config import read_settings
from softmax_lab.training.feed import Prefetcher
from softmax_lab.training.plan import make_plan
from softmax_lab.training.run_folder import RunFolder

KEY = jax.random.key(0)


@pytest.mark.parametrize("size", [5, 200])  # Fewer rows than the batch has ids, and more.
def test_parts_are_weighted_by_their_tokens_and_keep_their_rows_and_their_carry(size):
    rng = np.random.default_rng(size)
    table, carry = rng.standard_normal((size, 2), np.float32), rng.standard_normal(6, np.float32)
    ids = np.where(rng.random((6, 4)) < 0.6, rng.integers(1, size, (6, 4)), -1)
    ids[1::3] = -1  # One part has no token, and so a loss of NaN.

    def loss_and_grad(carry, ids, key):
        def loss(rows, scale):
            squares = (scale * rows.sum(-1) + carry[:, None]) ** 2
            return jnp.where(ids >= 0, squares, 0).sum() / (ids >= 0).sum()

        value, (rows, scale) = jax.value_and_grad(loss, (0, 1))(jnp.asarray(table)[ids], 1.0)
        return value, (optim.embedding_grad(table, ids, rows), scale), carry + ids[:, 0]

    in_parts = accumulated(loss_and_grad, 3, lambda ids: (ids >= 0).sum())
    loss, (rows, scale), next_carry = jax.device_get(jax.jit(in_parts)(carry, ids, KEY))

    real, sums = ids >= 0, table.astype(np.float64)[ids].sum(-1)
    errors, expected, found = (sums + carry[:, None])[real], *np.zeros((2, size + 1, 2))
    np.add.at(expected, ids[real], 2 * errors[:, None] / len(errors))
    np.add.at(found, rows.ids, rows.rows)
    assert (loss, scale) == pytest.approx(
        (np.mean(errors**2), np.mean(2 * errors * sums[real])), 1e-5
    )
    np.testing.assert_allclose(found[:size], expected[:size], atol=1e-6)
    assert set(rows.ids) - {size} == set(ids[real])
    assert len(rows.ids) == min(size, ids.size)
    np.testing.assert_allclose(next_carry, carry + ids[:, 0], rtol=1e-6)


def test_each_part_has_a_key_of_its_own():
    def noise(carry, batch, key):
        return jnp.float32(0), (), jax.random.uniform(key, (1,))

    drawn = jax.jit(accumulated(noise, 4, None))(np.zeros(4, np.float32), (), KEY)[2]
    assert len(set(drawn.tolist())) == 4


def test_a_batch_that_cannot_be_split_is_refused():
    with pytest.raises(ValueError, match=r"microbatches=2 must divide.*shape \(\)"):
        accumulated(lambda *_: None, 2, None)((), (np.zeros(4), np.zeros(())), KEY)


def plan(folder, **overrides):
    base = {"data.source": "zipf(vocab_size=50)", "batch_size": 8, "context": 3, "devices": 1}
    config = softmax_lab.load_config("lm_quickstart", base | overrides)
    return make_plan(read_settings(config), RunFolder(folder))


def test_microbatches_on_a_mesh_train_an_lstm_with_lazy_tables_as_whole_batches_do(tmp_path):
    def state_after_three_steps(**overrides):
        own = plan(tmp_path, model="lstm(width=4, layers=1)", head="tree", **overrides)
        at = own.placement
        with (
            at.active(),
            Prefetcher(own.trainer, at.sharding(), at.sharding(None, "data")) as feed,
        ):
            state = jax.jit(own.trainer.init, out_shardings=own.shardings)(feed.constant, None)
            advance = own.step.lower().compile()
            for step in np.arange(3, dtype=np.int32):
                state, _ = advance(state, feed.at(step), step, step + np.int32(1))
        return jax.device_get(state)

    whole, parts = state_after_three_steps(), state_after_three_steps(microbatches=4, devices=2)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-6), parts, whole)


def test_microbatches_divide_the_memory_of_a_step(tmp_path):
    def temporary_bytes(count):
        options = {"model": "feed_forward(width=16)", "head": "full", "optimizer": "sgd"}
        step = plan(tmp_path, batch_size=64, context=64, microbatches=count, **options).step
        return step.lower().compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(8) < temporary_bytes(1) / 3
