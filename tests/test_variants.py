import builtins
import contextlib
import functools
import sys
from typing import Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from softmax_lab import variants
from softmax_lab.attention import PerHead
from softmax_lab.errors import InputError
from softmax_lab.variants import Call, Registry

quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)
names = st.sampled_from(["tree", "size", "x", "log_n"])
literals = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3).map(tuple),
    max_leaves=5,
)

code = st.recursive(
    st.sampled_from(["trap", "trap()", "1", "'trap()'", "__import__('this')", "eval('trap()')"]),
    lambda inner: st.builds(
        str.format,
        st.sampled_from(
            [
                *("f(x={})", "f({})", "f(**{})", "{}(x={})", "({}, {})", "[{} for _ in {}]"),
                *("{}.attribute", "{}[{}]", "(lambda: {})()", "-{}", "{} + {}", "(y := {})"),
                *('f"{{{}}}"', "{}; {}", "{}\n{}", "{} if {} else 0", "{{{}: {}}}"),
            ]
        ),
        inner,
        inner,
    ),
    max_leaves=6,
)


def scaled(value, *, factor: float = 2.0, count: int = 1, mode: Literal["a", "b"] = "a"):
    """Multiplies."""
    return value * factor * count


REGISTRY = Registry("scaling", {"scaled": scaled})


@quick
@given(names, st.dictionaries(names, literals, max_size=3))
def test_a_call_reads_back_as_it_was_written(name, arguments):
    call = Call(name, arguments)
    assert repr(variants.parse(str(call))) == repr(call)


@quick
@given(code | st.text(max_size=30))
def test_nothing_in_a_string_runs_and_only_input_errors_are_raised(text):
    calls = []
    with pytest.MonkeyPatch.context() as patch:
        for name in ("trap", "f"):
            patch.setattr(builtins, name, lambda *a, **k: calls.append(a), raising=False)
        for read in (variants.parse, variants.parse_value, REGISTRY.fill):
            for attempt in (text, f"scaled(factor={text})"):
                with contextlib.suppress(InputError):
                    read(attempt)
    assert not calls
    assert "this" not in sys.modules


@pytest.mark.parametrize(
    "text",
    ["", "a.b", "f(1)", "f(x=1, x=2)", "f(**y)", "f(x=1+1)", "f(x=b'')", "f(x={})", "f(\0)", "1"],
)
def test_anything_but_names_and_literals_is_refused(text):
    with pytest.raises(InputError, match="Cannot read"):
        variants.parse(text)


@pytest.mark.parametrize(
    "text",
    [
        *("f(x=" * 50 + "1" + ")" * 50, "f(x=" + "-" * 9000 + "1)", "a" * 10_001, "(" * 9000),
        *(f"f(x={sign}0x{'f' * 5000})" for sign in ("", "-")),
    ],
    ids=lambda text: text[:9],
)
def test_a_string_past_the_limits_is_refused(text):
    with pytest.raises(InputError):
        variants.parse(text)


def test_an_odd_escape_in_a_string_prints_no_warning(recwarn):
    assert variants.parse(r"f(path='C:\data')").arguments == {"path": "C:\\data"}
    assert not recwarn


def test_one_argument_of_a_nested_call_is_rewritten():
    text = "cnn(size=1, objective=sampled(n=2))"
    rewritten = variants.with_argument(text, ["objective", "n"], 5)
    assert rewritten == "cnn(size=1, objective=sampled(n=5))"
    with pytest.raises(InputError, match="first name the variant"):
        variants.with_argument("cnn", ["objective", "n"], 5)


def test_arguments_are_bound_converted_and_filled_in():
    assert REGISTRY.bind("scaled(count=1e1)", factor=3)(2) == 60
    assert REGISTRY.fill("scaled(count=1e1)") == "scaled(factor=2.0, count=10, mode=a)"
    assert REGISTRY.fill(scaled) == "scaled(factor=2.0, count=1, mode=a)"
    assert REGISTRY.describe() == {"scaled(factor=2.0, count=1, mode=a)": "Multiplies."}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("scald", "Did you mean 'scaled'"),
        ("scaled(factr=1)", "Did you mean 'factor'"),
        ("scaled(count=1.5)", "whole number"),
        ("scaled(count=True)", "whole number"),
        ("scaled(count=1e999)", "whole number"),
        ("scaled(factor=1e999)", "finite"),
        (f"scaled(factor=1{'0' * 400})", "finite"),
        ("scaled(mode=c)", "Choose from: a, b"),
    ],
)
def test_a_wrong_name_or_argument_gets_its_mend(text, message):
    with pytest.raises(ValueError, match=message):
        REGISTRY.bind(text)


def test_a_decorator_does_not_hide_an_unknown_argument():
    wrapped = functools.wraps(scaled)(lambda *args, **kwargs: scaled(*args, **kwargs))
    with pytest.raises(InputError, match="Did you mean 'factor'"):
        REGISTRY.bind(wrapped, factr=1)


def test_a_name_is_never_redefined():
    assert REGISTRY.function("scaled") is scaled


def test_a_users_variant_replaces_a_built_in_one_and_says_so(monkeypatch):
    monkeypatch.setattr("softmax_lab.variants.REPLACED", set())
    registry = Registry("scaling", {"new": abs})
    assert registry.bind("new")(-2) == 2 and registry.is_built_in("new")
    with pytest.warns(match="Your scaling 'new' replaces the built-in"):
        registry.register("new", scaled)
    assert registry.bind("new(factor=3)")(-2) == -6 and not registry.is_built_in("new")
    with pytest.raises(InputError, match="already registered"):
        registry.register("new", abs)


@pytest.mark.parametrize(
    "value", [("a", "b"), (1, (2, 3)), (None,), (10**400,), float("nan"), True]
)
def test_what_is_no_array_of_numbers_is_refused_where_one_is_due(value):
    with pytest.raises(InputError, match="s must be numeric"):
        variants.convert(value, PerHead, "s")
