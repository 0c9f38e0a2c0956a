import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from softmax_lab import optim
from softmax_lab.tasks.config import read_settings
from softmax_lab.tasks.task import Task
from softmax_lab.training.plan import make_plan
from softmax_lab.training.run_folder import RunFolder
from softmax_lab.training.step import Trainer
from tests import toy_task


def plan(folder, **overrides):
    return make_plan(read_settings(toy_task.config(**overrides)), RunFolder(folder))


@pytest.mark.parametrize(
    ("name", "twin"),
    [
        ("sgd(momentum=0.5)", lambda rate: optax.sgd(rate, momentum=0.5)),
        ("adagrad", optax.adagrad),
        ("adam(b1=0.8)", lambda rate: optax.adam(rate, b1=0.8)),
        ("adamw(weight_decay=0.3)", lambda rate: optax.adamw(rate, weight_decay=0.3)),
    ],
)
def test_steps_equal_a_plain_optax_loop_and_leave_frozen_weights_alone(name, twin):
    start = {"table": np.arange(6, dtype=np.float32).reshape(3, 2), "fixed": np.ones(2, np.float32)}

    def loss_and_grad(constants, params, carry, ids, key):
        rows = params["table"][ids]
        grads = {"table": optim.embedding_grad(params["table"], ids, 2 * rows)}
        return jnp.sum(rows**2), grads, carry

    task = Task(
        init=None,
        batch=lambda constants, key, step: jnp.array([step % 3, 1]),
        loss_and_grad=loss_and_grad,
        evaluate=None,
        tokens_per_step=2,
        frozen=("fixed",),
        steps_per_call=4,
    )
    settings = read_settings(
        toy_task.config(optimizer=name, schedule="cosine(warmup=0)", clip_norm=9, log_every=2)
    )
    trainer = Trainer(task, settings, horizon=5)
    inputs = trainer.inputs()
    state, tally = jax.jit(trainer.advance)(jax.jit(trainer.init)(inputs, start), inputs, 0, 4)

    tx = optax.chain(optax.clip_by_global_norm(9), twin(optax.cosine_decay_schedule(0.1, 5)))

    @jax.jit
    def plain_step(table, tx_state, ids):
        loss, grad = jax.value_and_grad(lambda table: jnp.sum(table[ids] ** 2))(table)
        updates, tx_state = tx.update(grad, tx_state, table)
        return table + updates, tx_state, loss

    table, tx_state, losses = start["table"], tx.init(start["table"]), [0] * 4
    for step in range(4):
        table, tx_state, losses[step] = plain_step(table, tx_state, np.array([step % 3, 1]))
    np.testing.assert_allclose(state.params["table"], table, rtol=1e-5)
    np.testing.assert_array_equal(state.params["fixed"], start["fixed"])
    np.testing.assert_allclose(tally.loss_sum / tally.loss_count, np.mean(losses[2:]), rtol=1e-5)


def test_seed_and_learning_rate_do_not_change_the_program(tmp_path):
    def program(**overrides):
        return plan(tmp_path, **overrides).step.lower().as_text()

    assert program() == program(seed=7, learning_rate=0.3) != program(model__width=4)


@pytest.mark.parametrize("optimizer", ["sgd", "adagrad", "lazy_adam"])
@pytest.mark.parametrize("steps_per_call", [1, 5])
def test_a_row_sparse_step_copies_no_table(tmp_path, optimizer, steps_per_call):
    rows, width = 1_000_000, 16
    options = {"optimizer": optimizer, "steps_per_call": steps_per_call, "clip_norm": 1}
    step = plan(tmp_path, data__rows=rows, model__width=width, **options).step
    memory = step.lower().compile().memory_analysis()
    assert memory.alias_size_in_bytes >= 4 * rows * width
    assert memory.temp_size_in_bytes < 4 * rows * width / 100
