"""The error for a user's mistake, the wording that such errors share, and the exit codes."""

import difflib
import enum
from collections.abc import Iterable


class InputError(ValueError):
    """A mistake in what the caller gave. The command line prints it without a traceback."""


class ExitCode(enum.IntEnum):
    """How a command ended. A run's status has the code of the same name."""

    FINISHED = 0
    FAILED = 1
    BAD_INPUT = 2
    DIVERGED = 3
    INTERRUPTED = 75  # EX_TEMPFAIL: the same command will go on from here.


def require(condition: object, message: str) -> None:
    """Raises `InputError(message)` unless the condition holds."""
    if not condition:
        raise InputError(message)


def unknown(kind: str, name: str, choices: Iterable[str]) -> InputError:
    """The error for a name that is not among the choices, with the nearest match."""
    choices = sorted(choices)
    nearest = difflib.get_close_matches(name, choices, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    listing = f"Choose from: {', '.join(choices)}." if choices else "There are none to choose from."
    return InputError(f"Unknown {kind} {name!r}.{hint} {listing}")
