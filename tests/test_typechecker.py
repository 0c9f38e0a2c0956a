"""The suite checks shapes and types while it traces."""

import numpy as np
import pytest
from jaxtyping import Float, TypeCheckError, jaxtyped

from softmax_lab.heads import self_normalized
from tests import typechecker


def test_the_heads_are_checked():
    with pytest.raises(TypeCheckError, match="live"):
        self_normalized.fraction_of("no array", 0.1, None)


def test_a_function_that_is_defined_again_has_its_own_shapes_and_defaults():
    def scaled(size, default):
        @jaxtyped(typechecker=typechecker.check)
        def scale(x: Float[np.ndarray, f"{size}"], by: int = default) -> Float[np.ndarray, " n"]:
            return by * x

        return scale

    for size, default in [(2, 5), (2, 7), (3, 7)]:
        assert scaled(size, default)(np.ones(size)).tolist() == [default] * size
        with pytest.raises(TypeCheckError):
            scaled(size, default)(np.ones(size + 1))
