"""Formal languages: what belongs to each, and how to draw its members.

A string is an array of symbol ids, padded on the right with zeros, with its length. The languages
after FIRST and PARITY are defined as in FLaRe (Butoi et al., 2025).
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Integer, PRNGKeyArray

from softmax_lab.errors import require
from softmax_lab.variants import Registry

MAX_ALPHABET = 256
MAX_DEPTH = 1000

String = Integer[Array, " width"]
Length = int | Integer[Array, ""]
Sampler = Callable[[PRNGKeyArray, Any, int], tuple[String, Length]]
"""`(key, length, width) -> (string, its length)`, of the length asked for or a little less."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Language:
    """A set of strings, and the means to draw them.

    Attributes:
        contains: `(string, length) -> bool`. It gives every label, however a string was drawn.
        alphabet: The symbols, in the order of their ids.
        member: Draws a member. Without it strings are uniform, which suits a language that holds
            half of them.
        near_miss: Draws a string that looks like a member and is likely to be none.
        shortest: No string shorter than this is drawn, since all would have one label.
        reads_padding: If false, `contains` is given the string alone, cut to its length.
    """

    contains: Callable[..., Bool[Array, ""]]
    alphabet: Sequence[str] = "01"
    member: Sampler | None = None
    near_miss: Sampler | None = None
    shortest: int = 0
    reads_padding: bool = True


def first() -> Language:
    """Bit strings that start with 1."""
    return Language(contains=lambda bits, length: bits[0] == 1)


def parity() -> Language:
    """Bit strings with an odd number of 1s."""
    return Language(contains=lambda bits, length: bits.sum() % 2 == 1)


def even_pairs() -> Language:
    """Bit strings with an even number of 01s and 10s, which is to say that they end as they start.

    Half of all strings are members, and each of the others is one changed bit from a member.
    """

    def contains(bits: String, length: Length) -> Array:
        return bits[0] == bits[jnp.maximum(length - 1, 0)]

    return Language(contains=contains, shortest=2)


def majority() -> Language:
    """Bit strings with more 1s than 0s.

    On either side, the count of 1s lies at a log-uniform distance from the boundary. So narrow
    majorities are common at any length, and wide ones occur too.
    """

    def sampler(is_member: bool) -> Sampler:
        def sample(key: PRNGKeyArray, length: Length, width: int) -> tuple[String, Length]:
            noise = jax.random.uniform(key, (1 + width,))
            half = length // 2
            distance = jnp.floor((length - half + 1) ** noise[0]).astype(jnp.int32)
            ones = half + distance if is_member else half + 1 - distance
            # The 1s stand where the noise is least.
            order = jnp.where(jnp.arange(width) < length, noise[1:], jnp.inf)
            return (ones > 0) & (order <= jnp.sort(order)[ones - 1]), length

        return sample

    return Language(
        contains=lambda bits, length: 2 * bits.sum() > length,
        member=sampler(is_member=True),
        near_miss=sampler(is_member=False),
        shortest=1,
    )


def cycle_navigation(*, size: int = 5) -> Language:
    """Moves around a cycle (back, stay or forward), then the final position: `> > = < 1`."""
    _require_within(2, MAX_ALPHABET - 3, "cycle_navigation's size", size)
    stay = size + 1  # The places come first in the alphabet, then <, = and >.

    def place(string: String, length: Length) -> Array:
        return jnp.sum(string - stay, where=jnp.arange(len(string)) < length - 1) % size

    def contains(string: String, length: Length) -> Array:
        only_moves = jnp.all(string >= size, where=jnp.arange(len(string)) < length - 1)
        return (length > 0) & only_moves & (string[length - 1] == place(string, length))

    def member(key: PRNGKeyArray, length: Length, width: int) -> tuple[String, Length]:
        moves = stay + jax.random.randint(key, (width,), -1, 2)
        return jnp.where(jnp.arange(width) == length - 1, place(moves, length), moves), length

    return Language(
        contains=contains,
        alphabet=(*map(str, range(size)), *"<=>"),
        member=member,
        near_miss=_with_wrong_answer(member, size),
        shortest=1,
    )


def modular_arithmetic(*, modulus: int = 5) -> Language:
    """True equations, worked from left to right without precedence: `1 - 3 * 2 = 1`, modulo 5."""
    _require_within(2, MAX_ALPHABET - 4, "modular_arithmetic's modulus", modulus)
    plus, minus, _, equals = range(modulus, modulus + 4)

    def value(string: String, length: Length) -> Array:
        """That of the expression on the left of the equals sign."""

        def step(total: Array, term: tuple[Array, ...]) -> tuple[Array, None]:
            operator, digit, is_on_the_left = term
            results = [total + digit, total - digit]
            result = jnp.select([operator == plus, operator == minus], results, total * digit)
            return jnp.where(is_on_the_left, result % modulus, total), None

        places = jnp.arange(2, len(string), 2)
        terms = string[places - 1], string[places], places < length - 1
        return jax.lax.scan(step, string[0], terms)[0]

    def contains(string: String, length: Length) -> Array:
        i = jnp.arange(len(string))
        is_operator = (string >= plus) & (string < equals)
        fits = jnp.select(
            [i % 2 == 0, i == length - 2], [string < modulus, string == equals], is_operator
        )
        is_equation = (length >= 3) & (length % 2 == 1) & jnp.all(fits, where=i < length)
        return is_equation & (string[length - 1] == value(string, length))

    def member(key: PRNGKeyArray, length: Length, width: int) -> tuple[String, Length]:
        length, i = length - 1 + length % 2, jnp.arange(width)
        is_digit = i % 2 == 0
        lowest, above = jnp.where(is_digit, 0, plus), jnp.where(is_digit, modulus, equals)
        string = jnp.where(
            i == length - 2, equals, jax.random.randint(key, (width,), lowest, above)
        )
        return jnp.where(i == length - 1, value(string, length), string), length

    return Language(
        contains=contains,
        alphabet=(*map(str, range(modulus)), *"+-*="),
        member=member,
        near_miss=_with_wrong_answer(member, modulus),
        shortest=3,
    )


def dyck(*, kinds: int = 2, depth: int = 3) -> Language:
    """Balanced brackets of several kinds, nested to a bounded depth: `(0 (1 )1 )0`.

    A member is a random walk that opens or closes with equal chances wherever it may do both. A
    near miss is such a walk that may go one level too deep.
    """
    _require_within(1, MAX_ALPHABET // 2, "dyck's kinds", kinds)
    _require_within(1, MAX_DEPTH, "dyck's depth", depth)

    # Symbol k opens a bracket of kind k, and symbol `kinds` + k closes it. The stack holds the
    # symbols that would close the open brackets, the innermost first, and then zeros.
    def after(stack: Array, symbol: Array) -> Array:
        pushed = jnp.concatenate([kinds + symbol[None], stack[:-1]])
        return jnp.where(symbol < kinds, pushed, jnp.pad(stack[1:], (0, 1)))

    def contains(string: String, length: Length) -> Array:
        def step(stack: Array, place: tuple[Array, Array]) -> tuple[Array, Array]:
            symbol, is_real = place
            is_legal = jnp.where(symbol < kinds, stack[-1] == 0, stack[0] == symbol)
            return jnp.where(is_real, after(stack, symbol), stack), is_legal | ~is_real

        places = string, jnp.arange(len(string)) < length
        stack, is_legal = jax.lax.scan(step, jnp.zeros(depth, string.dtype), places)
        return is_legal.all() & (stack[0] == 0)

    def walk(deepest: int) -> Sampler:
        def step(stack: Array, place: tuple[Array, Array]) -> tuple[Array, Array]:
            wish, remaining = place
            level = jnp.count_nonzero(stack)
            may_open = (level < deepest) & (level < remaining)
            opens = (level == 0) | (may_open & (wish < kinds))
            symbol = jnp.where(opens, wish % kinds, stack[0])
            return after(stack, symbol), symbol

        def sample(key: PRNGKeyArray, length: Length, width: int) -> tuple[String, Length]:
            length = length - length % 2
            wishes = jax.random.randint(key, (width,), 0, 2 * kinds)
            places = wishes, length - jnp.arange(width)
            return jax.lax.scan(step, jnp.zeros(deepest, wishes.dtype), places)[1], length

        return sample

    return Language(
        contains=contains,
        alphabet=tuple(f"{side}{kind}" for side in "()" for kind in range(kinds)),
        member=walk(depth),
        near_miss=walk(depth + 1),
        shortest=2,
    )


def _with_wrong_answer(member: Sampler, answers: int) -> Sampler:
    """Draws a member, and puts another of the first `answers` symbols at its end."""

    def sample(key: PRNGKeyArray, length: Length, width: int) -> tuple[String, Length]:
        member_key, error_key = jax.random.split(key)
        string, length = member(member_key, length, width)
        wrong = (string + jax.random.randint(error_key, (), 1, answers)) % answers
        return jnp.where(jnp.arange(width) == length - 1, wrong, string), length

    return sample


def _require_within(least: int, most: int, name: str, value: int) -> None:
    require(least <= value <= most, f"{name} must be from {least} to {most:,}, not {value}.")


LANGUAGES: Registry[Language] = Registry(
    "language",
    {
        "first": first,
        "parity": parity,
        "majority": majority,
        "even_pairs": even_pairs,
        "cycle_navigation": cycle_navigation,
        "modular_arithmetic": modular_arithmetic,
        "dyck": dyck,
    },
)
