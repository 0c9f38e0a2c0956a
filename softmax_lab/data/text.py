"""The one place where a user's file becomes text."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from softmax_lab.errors import InputError, require

OnRead = Callable[[int], None] | None
"""What is told the number of bytes that each read takes from the disk, for a progress bar."""


def _open_zstd(file: IO[bytes]) -> IO[bytes]:
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(file, "zstd"))


COMPRESSIONS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
}
BYTE_ORDER_MARK = "\ufeff"
_MEMORY_PER_BYTE = 4  # The least that a line takes, once it is cut into words or cells.
_ADVICE = (
    "If it is text, set data.encoding to the encoding it was saved in, such as gbk, cp1252 or "
    "utf-16. If it is an archive or a document, unpack it or save its text as a plain text file."
)

# A decoder reads ahead, so its error cannot tell the line. It leaves a NUL there instead.
codecs.register_error("softmax_lab.nul", lambda error: ("\0", error.end))


class _WatchedFile(io.FileIO):
    on_read: OnRead = None

    def readinto(self, buffer: Any) -> int:
        size = super().readinto(buffer)
        if self.on_read:
            self.on_read(size)
        return size


@contextlib.contextmanager
def opened(path: Path, encoding: str | None = None, on_read: OnRead = None) -> Iterator[IO[Any]]:
    """A file, decompressed if its name says so: as text in an encoding, or else as bytes."""
    try:
        with contextlib.ExitStack() as stack:
            raw = stack.enter_context(_WatchedFile(path))
            raw.on_read = on_read
            file: Any = stack.enter_context(io.BufferedReader(raw))
            if decompress := COMPRESSIONS.get(path.suffix.lower()):
                file = stack.enter_context(decompress(file))
            if encoding is not None:
                file = stack.enter_context(io.TextIOWrapper(file, encoding, "softmax_lab.nul"))
            yield file
    except UnicodeError as error:
        raise InputError(f"{path} is not {encoding} text ({error}). {_ADVICE}") from None
    except LookupError:
        raise InputError(f"{encoding!r} is not a text encoding. {_ADVICE}") from None
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path}: {reason}.") from None


def read_pieces(path: Path, encoding: str, limit: int, on_read: OnRead = None) -> Iterator[str]:
    """Streams a text file's lines, cutting any longer than `limit` characters into pieces.

    A line's last piece ends in `"\\n"`, unless the file ends without one. Only LF, CRLF and CR end
    a line. A byte-order mark is dropped from the start of any line, where joining files leaves it.
    """
    with opened(path, encoding, on_read) as file:
        starts_line, number = True, 1
        while piece := file.readline(limit):
            if "\0" in piece:  # A real NUL is valid UTF-8, but a sign of UTF-16.
                before = piece.partition("\0")[0][-20:]
                raise InputError(
                    f"{path} is not {encoding} text: line {number:,} has a NUL or a byte that does "
                    f"not decode{f', after {before!r}' if before else ''}. {_ADVICE}"
                )
            yield piece.lstrip(BYTE_ORDER_MARK) if starts_line else piece
            starts_line = piece.endswith("\n")
            number += starts_line


def read_lines(path: Path, encoding: str, max_length: int, *, cut: bool = False) -> Iterator[str]:
    """Streams a text file's lines without their ends.

    A line of over `max_length` characters is refused or, with `cut`, ends a little past that.
    """
    pieces = read_pieces(path, encoding, max_length + 3)
    for number, piece in enumerate(pieces, start=1):
        line = piece.removesuffix("\n")
        if len(line) > max_length and not cut:
            raise InputError(f"{path}, line {number}: over {max_length:,} characters long.")
        yield line
        while not piece.endswith("\n"):
            piece = next(pieces, "\n")


def require_fits_in_memory(path: Path) -> None:
    """Refuses at once a file that is to be held whole, and cannot be."""
    size, memory = path.stat().st_size, os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    require(
        _MEMORY_PER_BYTE * size <= memory,
        f"{path} is too large: it is held in memory, where its {size / 1e9:,.1f} GB would take "
        f"more than this machine's {memory / 1e9:,.1f} GB. Use a part of it.",
    )
