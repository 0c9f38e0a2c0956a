import jax
import numpy as np
import optax
import pytest

from softmax_lab.errors import InputError
from softmax_lab.optim.schedules import SCHEDULES


def factors(schedule, horizon, steps):
    return np.asarray(jax.vmap(lambda step: SCHEDULES.bind(schedule)(step, horizon))(steps))


def test_cosine_rises_in_a_line_and_then_falls_as_optax_does():
    found = factors("cosine(warmup=0.2, floor=0.1)", 50, np.arange(60))
    falling = optax.cosine_decay_schedule(1.0, 40, alpha=0.1)(np.arange(50))
    np.testing.assert_allclose(found, [*np.arange(1, 11) / 10, *falling], rtol=1e-5)


def test_step_decay_holds_four_epochs_of_thirteen_and_then_halves_each_epoch():
    by_epoch = [1, 1, 1, 1, *0.5 ** np.arange(1, 10)]
    steps = np.arange(13 * 2323)
    np.testing.assert_allclose(factors("step_decay", len(steps), steps), np.repeat(by_epoch, 2323))


@pytest.mark.parametrize("name", SCHEDULES.names())
@pytest.mark.parametrize("horizon", [1, 2, 2**31 - 1])
def test_the_first_step_learns_at_any_horizon(name, horizon):
    assert 0 < SCHEDULES.bind(name)(0, horizon) <= 1


@pytest.mark.parametrize("text", ["cosine(warmup=100)", "cosine(floor=2)", "step_decay(hold=14)"])
def test_a_senseless_argument_is_refused(text):
    with pytest.raises(InputError):
        SCHEDULES.bind(text)(0, 10)
