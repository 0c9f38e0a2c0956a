import jax
import numpy as np
import pytest

from softmax_lab.errors import InputError
from softmax_lab.models import BODIES


@pytest.mark.parametrize("order", [2, 4])
def test_each_output_is_a_function_of_its_own_n_gram(order):
    body = BODIES.bind(f"feed_forward(order={order}, width=3)")()
    inputs = np.random.default_rng(0).standard_normal((2, body.history + 5, 3))
    (hidden, _), variables = jax.jit(body.init_with_output)(jax.random.key(0), inputs, ())
    dense = jax.device_get(variables["params"]["Dense_0"])
    n_grams = np.stack([inputs[:, t : t + order - 1].reshape(2, -1) for t in range(5)], axis=1)
    expected = np.tanh(n_grams @ dense["kernel"] + dense["bias"])
    np.testing.assert_allclose(hidden, expected, atol=1e-5)


def test_a_model_without_context_is_refused():
    with pytest.raises(InputError, match="order"):
        BODIES.bind("feed_forward(order=1)")()
