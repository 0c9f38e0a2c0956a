"""The one place where a user's file becomes text."""

import bz2
import gzip
import lzma
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from softmax_lab.errors import InputError

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_BYTE_ORDER_MARK = "\ufeff"


def read_pieces(path: Path, encoding: str, limit: int) -> Iterator[str]:
    """Streams a text file's lines, cutting any longer than `limit` characters into pieces.

    A line's last piece ends in `"\\n"`, unless the file ends without one. Only LF, CRLF and CR end
    a line. A byte-order mark is dropped from the start of any line, where joining files leaves it.
    """
    advice = "Set data.encoding to the encoding it was saved in, such as gbk, cp1252 or utf-16."
    try:
        with _OPENERS.get(path.suffix.lower(), open)(path, "rt", encoding=encoding) as file:
            starts_line = True
            while piece := file.readline(limit):
                if "\0" in piece:  # Valid UTF-8, but a sign of UTF-16 or of a binary file.
                    raise UnicodeError("it holds NUL characters")
                yield piece.lstrip(_BYTE_ORDER_MARK) if starts_line else piece
                starts_line = piece.endswith("\n")
    except UnicodeError as error:
        reason = getattr(error, "reason", error)
        raise InputError(f"{path} is not {encoding} text ({reason}). {advice}") from None
    except LookupError:
        raise InputError(f"{encoding!r} is not a text encoding. {advice}") from None
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path}: {reason}.") from None


def read_lines(path: Path, encoding: str, max_length: int) -> Iterator[str]:
    """Streams a text file's lines without their ends, and refuses one that is too long."""
    for number, piece in enumerate(read_pieces(path, encoding, max_length + 3), start=1):
        line = piece.removesuffix("\n")
        if len(line) > max_length:
            raise InputError(f"{path}, line {number}: over {max_length:,} characters long.")
        yield line
