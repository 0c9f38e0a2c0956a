"""Generators: each is `(key, length) -> Example`, and draws one example on the device.

One that has a parameter `train` is told whether the example is for training, and may then draw a
shorter one and pad it.
"""

import inspect
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Integer, PRNGKeyArray

from softmax_lab.errors import require
from softmax_lab.tasks.sequences.example import Example
from softmax_lab.variants import Registry

PAD = -1
MAX_SYMBOLS = 2**20
WRITE, READ, IGNORE = 2, 3, 4
"""The tokens of `flip_flop` beside the bits 0 and 1."""


def max_retrieval(
    key: PRNGKeyArray, length: int, *, train: bool = False, classes: int = 10, shortest: int = 5
) -> Example:
    """The class of the item with the highest priority (Veličković et al., 2024).

    An item is a class and a priority that is uniform on [0, 1). A test has `length` items, and
    training has from `shortest` to `length`. See https://arxiv.org/abs/2410.01104.
    """
    _require_alphabet("max_retrieval's classes", classes)
    class_key, priority_key, length_key = jax.random.split(key, 3)
    items = _drawn_count(length_key, "shortest", shortest, length) if train else length
    is_real = jnp.arange(length) >= length - items
    tokens = jax.random.randint(class_key, (length,), 0, classes)
    priorities = jax.random.uniform(priority_key, (length,))
    highest = jnp.argmax(jnp.where(is_real, priorities, -1))
    return Example(
        tokens=jnp.where(is_real, tokens, PAD),
        features=priorities[:, None],
        targets=tokens[highest][None],
        vocab_size=classes,
        classes=classes,
    )


def recall(
    key: PRNGKeyArray,
    length: int,
    *,
    train: bool = False,
    keys: int = 16_384,
    values: int = 16,
    fewest_pairs: int = 2,
) -> Example:
    """Key-value pairs, then some of the keys again, each to be answered with its value.

    In a test, pairs fill three quarters of the `length` tokens, and no two have the same key. The
    rest are queries, each for another pair. Training has from `fewest_pairs` to that many pairs.
    """
    _require_alphabet("recall's keys", keys)
    _require_alphabet("recall's values", values)
    require(length >= 5, f"recall needs a length of at least 5, not {length}.")
    pairs = math.ceil(3 * length / 8)
    require(
        pairs <= keys,
        f"recall needs {pairs} different keys at length {length}: set generator.keys={pairs}.",
    )
    key_key, value_key, query_key, count_key = jax.random.split(key, 4)
    count = _drawn_count(count_key, "fewest_pairs", fewest_pairs, pairs) if train else pairs
    is_real = jnp.arange(pairs) >= pairs - count
    # The values are the first tokens of the vocabulary, and the keys follow.
    stored_keys = jnp.where(is_real, values + _distinct(key_key, pairs, keys), PAD)
    stored_values = jnp.where(is_real, jax.random.randint(value_key, (pairs,), 0, values), PAD)
    shuffled = jnp.argsort(jnp.where(is_real, jax.random.uniform(query_key, (pairs,)), 1))
    asked = shuffled[: length - 2 * pairs]
    stored = jnp.stack([stored_keys, stored_values], -1).ravel()
    return Example(
        tokens=jnp.concatenate([stored, stored_keys[asked]]),
        targets=stored_values[asked],
        vocab_size=values + keys,
        classes=values,
    )


def copy(
    key: PRNGKeyArray,
    length: int,
    *,
    train: bool = False,
    symbols: int = 32,
    shortest: int = 1,
    subsets: bool = False,
) -> Example:
    """A string and a separator, to be followed by the string again. Only the whole copy counts.

    A test's string has `length` symbols, and training has from `shortest` to `length`. With
    `subsets`, each training string uses only some of the symbols, so that short n-grams repeat in
    it as they do in long strings. Tests use all the symbols.
    """
    string = _string(key, length, train, symbols, shortest, subsets)
    return _string_then_answer(string, string, symbols)


def reverse(
    key: PRNGKeyArray,
    length: int,
    *,
    train: bool = False,
    symbols: int = 32,
    shortest: int = 1,
    subsets: bool = False,
) -> Example:
    """A string and a separator, to be followed by the string backwards. See `copy`."""
    string = _string(key, length, train, symbols, shortest, subsets)
    return _string_then_answer(string, jnp.roll(string[::-1], -jnp.sum(string == PAD)), symbols)


def flip_flop(key: PRNGKeyArray, length: int, *, ignore: float = 0.8) -> Example:
    """Pairs of an instruction and a bit. A read is answered with the bit that was last written.

    An instruction is "ignore" with the probability `ignore`, and otherwise a write or a read alike.
    The first is a write and the last a read (Liu et al., 2023): https://arxiv.org/abs/2306.00946.
    `length` counts tokens.
    """
    require(
        length >= 4 and length % 2 == 0, f"flip_flop needs an even length from 4, not {length}."
    )
    require(0 <= ignore < 1, f"flip_flop's ignore must be at least 0 and below 1, not {ignore}.")
    instruction_key, bit_key = jax.random.split(key)
    pairs, chances = length // 2, jnp.array([(1 - ignore) / 2, (1 - ignore) / 2, ignore])
    instructions = jax.random.choice(
        instruction_key, jnp.array([WRITE, READ, IGNORE]), (pairs,), p=chances
    )
    instructions = instructions.at[0].set(WRITE).at[-1].set(READ)
    bits = jax.random.randint(bit_key, (pairs,), 0, 2)
    last_write = jax.lax.cummax(jnp.where(instructions == WRITE, jnp.arange(pairs), 0))
    is_read = instructions == READ
    bits = jnp.where(is_read, bits[last_write], bits)
    return Example(
        tokens=jnp.stack([instructions, bits], -1).ravel(),
        targets=jnp.stack([jnp.where(is_read, bits, PAD), jnp.full(pairs, PAD)], -1).ravel(),
        vocab_size=IGNORE + 1,
        classes=2,
    )


def _string(
    key: PRNGKeyArray, length: int, train: bool, symbols: int, shortest: int, subsets: bool
) -> Integer[Array, " length"]:
    """Uniform symbols, padded on the right. A subset's size is log-uniform, from 4 symbols up."""
    _require_alphabet("The generator's symbols", symbols)
    string_key, length_key = jax.random.split(key)
    size = _drawn_count(length_key, "shortest", shortest, length) if train else length
    if train and subsets:
        count_key, subset_key, choice_key = jax.random.split(string_key, 3)
        least, most = math.log(min(4, symbols)), math.log(symbols)
        count = jnp.exp(jax.random.uniform(count_key, minval=least, maxval=most)).round()
        choices = jax.random.randint(choice_key, (length,), 0, count.astype(jnp.int32))
        string = jax.random.permutation(subset_key, symbols)[choices]
    else:
        string = jax.random.randint(string_key, (length,), 0, symbols)
    return jnp.where(jnp.arange(length) < size, string, PAD)


def _string_then_answer(string: Array, answer: Array, symbols: int) -> Example:
    """The model predicts each symbol of the answer from the true ones before it.

    All its predictions are right exactly when greedy decoding would write the answer. The separator
    also opens the input, so that the first symbol follows something, as the others do.
    """
    # The string is padded on the left and the answer on the right, so no gap separates them.
    separator = jnp.array([symbols])
    first = jnp.roll(jnp.concatenate([separator, string]), jnp.sum(string == PAD))
    written = jnp.where(answer[1:] == PAD, PAD, answer[:-1])
    return Example(
        tokens=jnp.concatenate([first, separator, written]),
        targets=answer,
        vocab_size=symbols + 1,
        classes=symbols,
        whole=True,
    )


def _drawn_count(key: PRNGKeyArray, option: str, least: int, most: int) -> Integer[Array, ""]:
    require(
        1 <= least <= most,
        f"At this train_length, generator.{option} must be from 1 to {most}, not {least}.",
    )
    return jax.random.randint(key, (), least, most + 1)


def _distinct(key: PRNGKeyArray, count: int, size: int) -> Integer[Array, " count"]:
    """Different numbers below `size`, in random order, at a cost that does not grow with it.

    Draws from a range that is shorter by count − 1 become different when each adds its rank.
    """
    draws = jax.random.uniform(key, (count,))
    ranks = jnp.argsort(jnp.argsort(draws))
    return jnp.minimum(draws * (size - count + 1), size - count).astype(jnp.int32) + ranks


def _require_alphabet(name: str, size: int) -> None:
    require(2 <= size <= MAX_SYMBOLS, f"{name} must be from 2 to {MAX_SYMBOLS:,}, not {size}.")


GENERATORS: Registry[Example] = Registry(
    "generator",
    {
        "max_retrieval": max_retrieval,
        "recall": recall,
        "copy": copy,
        "reverse": reverse,
        "flip_flop": flip_flop,
    },
    context=("key", "length", "train"),
)


def register_generator(name: str, generate: Callable[..., Example]) -> None:
    """Adds a value of `config.generator`, for the task `sequences`.

    Args:
        name: A Python identifier.
        generate: `(key, length, *, options) -> Example`, which draws one example with JAX.
            `length` is a Python integer: the config's `train_length`, or a length of the test
            curve. Each option needs a default, and becomes the flag `--config.generator.OPTION`.
            A parameter named `train` is no option: it is true for training examples.
    """
    require(
        not callable(generate) or _takes_key_and_length(generate),
        f"The generator {name} must take (key, length), and have a default for anything else.",
    )
    GENERATORS.register(name, generate)


def _takes_key_and_length(generate: Callable[..., Example]) -> bool:
    signature = inspect.signature(generate)
    try:
        signature.bind(
            "key", "length", **{"train": True} if "train" in signature.parameters else {}
        )
    except TypeError:
        return False
    return True
