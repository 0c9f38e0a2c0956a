"""Call strings such as `"cnn(objective=sampled(num_samples=512))"`, and the registries they name.

A call string is parsed, never evaluated. Its arguments are literals or nested call strings, and a
nested one reaches the variant as a string.
"""

import ast
import dataclasses
import functools
import inspect
import keyword
import math
import numbers
import re
import types
import typing
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, TypeVar

import numpy as np

from softmax_lab.errors import InputError, require, unknown

MAX_LENGTH = 10_000
MAX_NESTING = 16
MAX_INTEGER_BITS = 2048
"""Past any float, and short of the integers that Python refuses to print."""

Result = TypeVar("Result")
Variant = str | Callable[..., Result]

USER_CODE: dict[tuple[str, str], tuple[Path, bytes]] = {}
"""For the kind and name of each variant that a user has registered: its file, as it then was."""
IMPORTED: dict[Path, bytes] = {}
"""The files that the command's `--import` flags have run, as they then were."""
REPLACED: set[str] = set()
"""The names of the built-in variants that a user's have replaced."""


@dataclasses.dataclass(frozen=True)
class Call:
    """A parsed call string; `str(call)` gives its canonical text."""

    name: str
    arguments: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __str__(self) -> str:
        arguments = ", ".join(f"{key}={_write(value)}" for key, value in self.arguments.items())
        return f"{self.name}({arguments})" if arguments else self.name


def parse(text: str) -> Call:
    """Reads `name` or `name(key=value, ...)`."""
    return _read_call(_syntax_tree(text), text, depth=0)


def parse_value(text: str) -> Any:
    """Reads one argument's value: a literal, a tuple of values or a nested call string."""
    return _read_value(_syntax_tree(text), text, depth=0)


@functools.lru_cache  # Each level asks about the next twice, which would double the time.
def is_nested(value: str) -> bool:
    """Whether an argument's text is a call string in its own right, and so needs no quotes."""
    try:
        return parse_value(value) == value
    except InputError:
        return False


def names_in(texts: Iterable[str]) -> set[str]:
    """The variants that these call strings name, at any depth."""
    return set(re.findall(r"\b\w+\b(?!=)", " ".join(texts)))


def with_argument(text: str, path: Sequence[str], value: Any) -> str:
    """The call string with one argument set; a longer path reaches into nested call strings."""
    call, (key, *rest) = parse(text), path
    if rest:
        inner = call.arguments.get(key)
        require(
            isinstance(inner, str),
            f"To set {'.'.join(path)}, first name the variant: {call.name}({key}=NAME).",
        )
        value = with_argument(str(inner), rest, value)
    return str(Call(call.name, {**call.arguments, key: value}))


def convert(value: Any, annotation: Any, name: str) -> Any:
    """Checks a literal against a type annotation; `1e4` will do for an int, and `1` for a float."""
    origin, members = typing.get_origin(annotation), typing.get_args(annotation)
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if origin is Annotated:
        return convert(value, members[0], name)
    if origin in (typing.Union, types.UnionType):
        errors = []
        for member in members:
            try:
                return convert(value, member, name)
            except InputError as error:
                errors.append(error)
        raise errors[0]
    if origin is Literal:
        if value not in members:
            raise unknown(name, str(value), members)
    elif origin is tuple:
        items = value if isinstance(value, tuple | list) else [value]
        return tuple(convert(item, members[0], f"each of {name}") for item in items)
    elif annotation is int:
        require(is_number and value % 1 == 0, f"{name} must be a whole number, not {value!r}.")
        require(_is_finite(value), f"{name} is too large.")
        return int(value)
    elif annotation is float:
        require(is_number and _is_finite(value), f"{name} must be a finite number, not {value!r}.")
        return float(value)
    elif annotation in _NOUNS:
        require(
            isinstance(value, annotation), f"{name} must be {_NOUNS[annotation]}, not {value!r}."
        )
    elif hasattr(annotation, "array_type") or annotation is np.number:  # From jaxtyping.
        require(_is_numeric(value), f"{name} must be numeric, not {value!r}.")
    return value


class Registry(Generic[Result]):
    """The variants of one kind, by name.

    A function's options are its keyword-only parameters and those with a default, less the names in
    `context`, which the library supplies. An option annotated `Annotated[str, registry]` names a
    variant of that other registry.

    Args:
        kind: What a variant is called in messages.
        functions: The built-in variants.
        context: The parameters that are no options.
    """

    def __init__(
        self,
        kind: str,
        functions: Mapping[str, Callable[..., Result]],
        *,
        context: Sequence[str] = (),
    ) -> None:
        self.kind = kind
        self._built_in = dict(functions)
        self._functions = dict(self._built_in)
        self._context = context

    def names(self) -> list[str]:
        """Every registered name, in order of registration."""
        return list(self._functions)

    def is_built_in(self, name: str) -> bool:
        """Whether the name stands for the library's own variant, and not for a user's."""
        return self.function(name) is self._built_in.get(name)

    def register(self, name: str, function: Callable[..., Result]) -> None:
        """Adds a variant. It replaces a built-in one of its name, but not another of the user's."""
        require(_is_name(name), f"A {self.kind}'s name must be a Python identifier, not {name!r}.")
        require(callable(function), f"The {self.kind} {name!r} must be a function: {function!r}")
        taken = self._functions.get(name, function)
        require(
            taken is self._built_in.get(name) or _origin(taken) == _origin(function),
            f"The {self.kind} {name!r} is already registered; choose another name.",
        )
        if taken is self._built_in.get(name) is not function:
            warnings.warn(f"Your {self.kind} {name!r} replaces the built-in one.", stacklevel=3)
            REPLACED.add(name)
        self._functions[name] = function
        USER_CODE.pop((self.kind, name), None)
        path, _ = _origin(function)
        if path.suffix == ".py" and path.is_file() and Path(__file__).parent not in path.parents:
            USER_CODE[self.kind, name] = path, path.read_bytes()

    def function(self, name: str) -> Callable[..., Result]:
        """The function registered under a name."""
        if name not in self._functions:
            raise unknown(self.kind, name, self._functions)
        return self._functions[name]

    def bind(self, variant: Variant[Result], **options: Any) -> functools.partial[Result]:
        """The variant's function with its options bound; `options` override the call string's."""
        if isinstance(variant, str):
            call = parse(variant)
            function, options = self.function(call.name), {**call.arguments, **options}
        else:
            require(callable(variant), f"A {self.kind} is a call string or a function: {variant!r}")
            function = variant
        name, known = self._name(variant), self._options(function)
        parameters = inspect.signature(function).parameters.values()
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        for key, value in options.items():
            if key not in known and not takes_any:
                raise unknown(f"argument of {name}", key, known)
            if key in known and _is_literal(value):
                options[key] = convert(value, known[key].annotation, f"{name}'s {key}")
        for key, parameter in known.items():
            given = key in options or parameter.default is not parameter.empty
            require(given, f"The {self.kind} {name} needs an argument: {name}({key}=...).")
        return functools.partial(function, **options)

    def takes(self, variant: Variant[Result], name: str) -> bool:
        """Whether the variant's function has a parameter of this name."""
        function = self.function(parse(variant).name) if isinstance(variant, str) else variant
        return name in inspect.signature(function).parameters

    def build(self, variant: Variant[Result], **context: Any) -> Result:
        """Calls the variant's function with its options, and with the context that it names."""
        bound = self.bind(variant)
        wanted = inspect.signature(bound).parameters
        return bound(**{key: value for key, value in context.items() if key in wanted})

    def fill(self, variant: Variant[Result], **options: Any) -> str:
        """The call string with every default filled in. Arrays and functions are left out."""
        bound = self.bind(variant, **options)
        parameters = self._options(bound)
        values = {key: parameter.default for key, parameter in parameters.items()} | bound.keywords
        for key, parameter in parameters.items():
            for inner in getattr(parameter.annotation, "__metadata__", ()):
                if isinstance(inner, Registry):
                    values[key] = inner.fill(values[key])
        literals = {key: value for key, value in values.items() if _is_literal(value)}
        return str(Call(self._name(variant), literals))

    def describe(self) -> dict[str, str]:
        """Each variant's call string with its defaults, and the first line of its docstring."""
        descriptions = {}
        for name, function in self._functions.items():
            defaults = {
                key: ... if parameter.default is parameter.empty else parameter.default
                for key, parameter in self._options(function).items()
            }
            summary = (inspect.getdoc(function) or "").partition("\n")[0]
            descriptions[str(Call(name, defaults))] = summary
        return descriptions

    def _name(self, variant: Variant[Result]) -> str:
        if isinstance(variant, str):
            return parse(variant).name
        function = variant.func if isinstance(variant, functools.partial) else variant
        registered = (name for name, other in self._functions.items() if other is function)
        return next(registered, getattr(function, "__name__", "custom"))

    def _options(self, function: Callable[..., Result]) -> dict[str, inspect.Parameter]:
        return {
            key: parameter
            for key, parameter in inspect.signature(function).parameters.items()
            if key not in self._context
            and (
                parameter.kind is parameter.KEYWORD_ONLY or parameter.default is not parameter.empty
            )
        }


_NOUNS = {bool: "True or False", str: "a name or a string", type(None): "None"}
_ENDS = {math.inf: "1e999", -math.inf: "-1e999"}
"""Python has no literal for infinity, and `inf` would be read back as a name."""


def _origin(function: Any) -> tuple[Path, Any]:
    """The file that defines a variant, and what tells it from the others if the file runs again."""
    inner = inspect.unwrap(getattr(function, "func", getattr(function, "build", function)))
    members = vars(inner).values() if isinstance(inner, type) else [inner]
    codes = [getattr(inspect.unwrap(member), "__code__", None) for member in members]
    files = [Path(code.co_filename) for code in codes if code and code.co_filename.endswith(".py")]
    own = [file for file in files if "site-packages" not in file.parts] or files
    is_top_level = inner is function and "<" not in getattr(inner, "__qualname__", "<")
    if not own:
        return Path(), function
    return own[0].absolute(), inner.__qualname__ if is_top_level else function


def _is_name(text: Any) -> bool:
    return isinstance(text, str) and text.isidentifier() and not keyword.iskeyword(text)


def _is_literal(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_literal, value))
    return value is None or isinstance(value, str | numbers.Real)


def _is_finite(number: Any) -> bool:
    return abs(number) < 2**1023 if type(number) is int else math.isfinite(number)


def _is_numeric(value: Any) -> bool:
    """Whether a literal is a number, or a rectangular array of them, that floats can hold."""
    if isinstance(value, bool):
        return False
    entries = np.array(value, object).flat
    return all(isinstance(x, numbers.Real) and (_is_finite(x) or x in _ENDS) for x in entries)


def _malformed(text: str, cause: str) -> InputError:
    return InputError(f"Cannot read {text[:200]!r}: {cause}. Write name or name(key=value, ...).")


def _syntax_tree(text: str) -> ast.expr:
    require(len(text) <= MAX_LENGTH, f"A call string has at most {MAX_LENGTH:,} characters.")
    try:
        with warnings.catch_warnings(action="ignore"):  # Python's advice on its own syntax.
            return ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise _malformed(text, "it is not a call string") from None


def _read_call(node: ast.expr, text: str, depth: int) -> Call:
    match node:
        case ast.Name(id=name):
            return Call(name)
        case ast.Call(func=ast.Name(id=name), args=[], keywords=keywords):
            arguments = {k.arg: _read_value(k.value, text, depth + 1) for k in keywords if k.arg}
            if len(arguments) < len(keywords):
                raise _malformed(text, "each argument needs a name of its own")
            return Call(name, arguments)
        case ast.Call(func=ast.Name()):
            raise _malformed(text, "each argument needs a name")
    raise _malformed(text, "only literals and names are allowed")


def _read_value(node: ast.expr, text: str, depth: int) -> Any:
    require(depth <= MAX_NESTING, f"A call string nests at most {MAX_NESTING} levels deep.")
    match node:
        case ast.Constant(value=int() as number) if number.bit_length() > MAX_INTEGER_BITS:
            raise _malformed(text, "a number in it is too large")
        case ast.Constant(value=None | int() | float() | str() as value):
            return value
        case ast.UnaryOp(op=ast.USub() | ast.UAdd(), operand=ast.Constant(value=int() | float())):
            sign = -1 if isinstance(node.op, ast.USub) else 1
            return sign * _read_value(node.operand, text, depth)
        case ast.Tuple(elts=items) | ast.List(elts=items):
            return tuple(_read_value(item, text, depth + 1) for item in items)
        case ast.Name(id="true" | "false" as word):
            return word == "true"
    return str(_read_call(node, text, depth))


def _write(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_write, value))}{',' * (len(value) == 1)})"
    if isinstance(value, float) and value in _ENDS:
        return _ENDS[value]
    if not isinstance(value, str):
        return "..." if value is ... else str(value)
    return value if is_nested(value) else repr(value)
