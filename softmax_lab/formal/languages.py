"""Languages of bit strings. Each is a JAX function from one string's bits to its membership."""

from jaxtyping import Array, Bool, Integer

from softmax_lab.variants import Registry

Bits = Integer[Array, " length"]


def first(bits: Bits) -> Bool[Array, ""]:
    """Strings that start with 1."""
    return bits[:1].sum() == 1


def parity(bits: Bits) -> Bool[Array, ""]:
    """Strings with an odd number of 1s."""
    return bits.sum() % 2 == 1


LANGUAGES: Registry[Array] = Registry("language", {"first": first, "parity": parity})
