"""The checker that jaxtyping's import hook applies to the annotations of the maths."""

from beartype import beartype

_CHECKERS = {}


def check(stub):
    """`beartype(stub)`, built once for each signature.

    jaxtyping gives it an empty function with the signature to check. It does so whenever a `def`
    is executed, which for the body of a loop or a gradient rule is on every trace.
    """
    defaults = len(stub.__defaults__ or ()), tuple(stub.__kwdefaults__ or ())
    key = stub.__module__, stub.__qualname__, stub.__code__, defaults, *stub.__annotations__.items()
    if key not in _CHECKERS:
        _CHECKERS[key] = beartype(stub)
    return _CHECKERS[key]
