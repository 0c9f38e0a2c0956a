"""Where labelled strings come from: drawn from a language, or read from files."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from softmax_lab.data import flare, labelled, sources
from softmax_lab.data.labelled import Examples
from softmax_lab.data.splits import NAMES
from softmax_lab.errors import InputError, require
from softmax_lab.formal import sampling
from softmax_lab.formal.classifiers import MAX_LENGTH
from softmax_lab.formal.languages import LANGUAGES, Language
from softmax_lab.tasks.formal import length_generalization as shared
from softmax_lab.tasks.formal.settings import FormalSettings

MAX_TRACED_LENGTHS = 256
"""A function that knows no padding is compiled once for each training length."""
_PROBED_STRINGS = 256


class Strings(NamedTuple):
    """A source of examples.

    Attributes:
        batch: As in `Task`. It gives `(symbols, lengths or None, labels)`.
        lengths: Those that occur in any split, in rising order.
        padded: Whether a batch may hold strings of different lengths.
        train_length: The mean length of a training string.
        held_out: By the prefix of its metrics, such as `valid/`, a function that gives a split.
        curve: Gives the test strings at each length that the final evaluation is scored at.
    """

    batch: Callable[[Any, Any, Array], Any]
    constants: Any
    alphabet: Sequence[str]
    lengths: Sequence[int]
    padded: bool
    train_length: float
    held_out: Mapping[str, Callable[[], Examples]]
    curve: Callable[[], dict[int, Examples]]
    facts: dict[str, Any]


def from_language(settings: FormalSettings) -> Strings:
    """Fresh strings for every step, and held-out ones that depend only on the seed."""
    language = LANGUAGES.bind(settings.language)()
    require(
        min(settings.train_length, settings.test_length) >= language.shortest,
        f"The language {settings.language} needs a train_length and a test_length of at least "
        f"{language.shortest}.",
    )
    longest, given = settings.train_length, settings.min_train_length
    shortest = longest if given is None else max(given, language.shortest)
    if not LANGUAGES.is_built_in(settings.language.partition("(")[0].strip()):
        _check(settings.language, language, shortest, longest)

    def batch(_: Any, key: Any, step: Array) -> Any:
        return _draw(language, key, settings.batch_size, shortest, longest)

    @functools.cache
    def held_out(split: str, shortest: int, longest: int) -> Examples:
        random, count = shared.held_out_random(settings, split, longest), settings.test_strings
        if language.member or shortest < longest:
            draw = jax.jit(lambda key: _draw(language, key, count, shortest, longest))
            return _examples(*draw(jax.random.key(random.randint(2**31))))
        symbols = random.randint(0, len(language.alphabet), (count, longest), np.int32)
        label = jax.jit(lambda symbols: sampling.labels(language, symbols, None, longest))
        return Examples(list(symbols), np.asarray(label(symbols)))

    curve = shared.curve_lengths(settings)
    return Strings(
        batch=batch,
        constants=(),
        alphabet=language.alphabet,
        lengths=sorted({*range(shortest, longest), *curve}),
        padded=shortest < longest or bool(language.member),
        train_length=(shortest + longest) / 2,
        held_out={
            "valid/": lambda: held_out("valid", shortest, longest),
            "test/": lambda: held_out("test", settings.test_length, settings.test_length),
        },
        curve=lambda: {length: held_out("test", length, length) for length in curve},
        facts={},
    )


def from_files(settings: FormalSettings) -> Strings:
    """The labelled strings of `data.source`: a file, a folder of splits, or a FLaRe language."""
    path = sources.locate(settings.data.source)
    if flare.is_flare(path):
        splits, alphabet = flare.load(path, settings.data, MAX_LENGTH)
        layout = flare.layout_of(path)
    else:
        loaded, layout = labelled.load(settings.data, MAX_LENGTH)
        splits = dict(zip(NAMES, loaded, strict=True))
        alphabet = settings.data.symbols
    symbols, train_lengths = splits["train"].padded()

    def batch(constants: Any, key: Any, step: Array) -> Any:
        chosen = jax.random.randint(key, (settings.batch_size,), 0, len(symbols))
        return jax.tree.map(lambda array: array[chosen], constants)

    def curve() -> dict[int, Examples]:
        """A point holds the test strings from half its length up."""
        test = splits["test"]
        bins = np.array([1 << max(len(string) - 1, 0).bit_length() for string in test.strings])
        return {int(top): test.take(np.flatnonzero(bins == top)) for top in np.unique(bins)}

    prefixes = {"valid/": "valid", "valid/long_": "valid_long", "test/": "test"}
    lengths = sorted({len(string) for split in splits.values() for string in split.strings})
    return Strings(
        batch=batch,
        constants=(symbols, train_lengths, splits["train"].labels),
        alphabet=alphabet,
        lengths=lengths,
        padded=len(lengths) > 1,
        train_length=float(train_lengths.mean()),
        held_out={
            prefix: functools.partial(splits.__getitem__, split)
            for prefix, split in prefixes.items()
            if split in splits
        },
        curve=curve,
        facts={
            "data_checksum": labelled.checksum([*splits.values()]),
            "splits": layout.report([sum(map(len, splits[name].strings)) for name in NAMES]),
        },
    )


def _draw(language: Language, key: Any, count: int, shortest: int, longest: int) -> Any:
    """Strings of uniform lengths, those lengths or None if all rows are full, and the labels."""
    lengths = None
    if shortest < longest:
        key, length_key = jax.random.split(key)
        lengths = jax.random.randint(length_key, (count,), shortest, longest + 1)
    if language.member:
        lengths = jnp.full(count, longest) if lengths is None else lengths
        return sampling.balanced(language, key, lengths, longest)
    if len(language.alphabet) == 2:
        symbols = shared.random_bits(key, count, longest)
    else:
        symbols = jax.random.randint(key, (count, longest), 0, len(language.alphabet))
    if lengths is not None:
        symbols = jnp.where(jnp.arange(longest) < lengths[:, None], symbols, 0)
    return symbols, lengths, sampling.labels(language, symbols, lengths, shortest)


def _examples(symbols: Any, lengths: Any, labels: Any) -> Examples:
    rows = zip(np.asarray(symbols), np.asarray(lengths), strict=True)
    return Examples([row[:length] for row, length in rows], np.asarray(labels))


def _check(name: str, language: Language, shortest: int, longest: int) -> None:
    """Refuses a user's language whose functions break their contracts."""
    require(
        language.reads_padding or longest - shortest < MAX_TRACED_LENGTHS,
        f"To train on over {MAX_TRACED_LENGTHS} lengths, the function of the language {name} must "
        "take (string, length), where the string is padded with zeros.",
    )
    number = jax.ShapeDtypeStruct((), jnp.int32)
    for width in {longest} if language.reads_padding else {shortest, longest}:
        arguments = [jax.ShapeDtypeStruct((width,), jnp.int32), *[number] * language.reads_padding]
        try:
            answer = jax.eval_shape(language.contains, *arguments)
        except jax.errors.JAXTypeError:
            answer = None
        except IndexError as error:
            raise InputError(f"The language {name} fails at length {width}: {error}") from None
        require(
            getattr(answer, "shape", None) == (),
            f"The language {name} must turn one string's symbols into one truth value, "
            "with jax.numpy operations and no Python `if` on the symbols.",
        )
    if language.member:
        _check_sampler(name, language, shortest, longest)


def _check_sampler(name: str, language: Language, shortest: int, longest: int) -> None:
    sampler: Any = language.member
    key = jax.random.key(0)
    contract = (
        f"The sampler of {name} must turn (key, length, width) into a pair: `width` symbol ids, "
        "and the string's length. `length` is traced, so only `width` may set a shape."
    )
    try:
        drawn = jax.eval_shape(lambda length: sampler(key, length, longest), jnp.int32(longest))
    except (TypeError, IndexError) as error:
        raise InputError(f"{contract} It fails: {str(error).splitlines()[0]}") from None
    require(isinstance(drawn, tuple) and [x.shape for x in drawn] == [(longest,), ()], contract)
    draw = jax.jit(lambda key: _draw(language, key, _PROBED_STRINGS, shortest, longest))
    symbols, lengths, labels = jax.device_get(draw(key))
    require(
        np.all((symbols >= 0) & (symbols < len(language.alphabet))),
        f"The sampler of {name} gives ids outside its {len(language.alphabet)} symbols.",
    )
    require(
        np.all((lengths >= 0) & (lengths <= longest)),
        f"The sampler of {name} gives a length below 0, or above the one that it is asked for.",
    )
    if not 0.35 <= labels.mean() <= 0.65:
        cause = "its sampler draws non-members" if labels.mean() < 0.5 else "edits seldom leave it"
        warnings.warn(
            f"{labels.mean():.0%} of the strings drawn for {name} are members, and not half: "
            f"{cause}. A constant answer will score well.",
            stacklevel=2,
        )
