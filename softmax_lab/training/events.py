"""TensorBoard event files, written without TensorFlow."""

import contextlib
import hashlib
import io
import itertools
import json
import textwrap
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tensorboard.backend.event_processing.event_file_loader import (
    LegacyEventFileLoader,
    RawEventFileLoader,
)
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.scalar.summary_v2 import scalar_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

CONFIG = "config"
"""The tag of the text with which each launch logs its config."""
_PREFIX = "events.out.tfevents."


class EventFile:
    """One launch's events. Each is written at once, so a failed write raises in the caller."""

    def __init__(self, folder: Path, first_step: int) -> None:
        # TensorBoard reads a run's files in the order of their names.
        last = max((int(file.name.removeprefix(_PREFIX)) for file in _numbered(folder)), default=-1)
        self._file = folder / f"{_PREFIX}{last + 1:06}"
        self._write(Event(file_version="brain.Event:2"))
        # This makes TensorBoard forget what an earlier launch logged past its last checkpoint.
        self._write(Event(step=first_step, session_log=SessionLog(status=SessionLog.START)))

    def hparams(self, columns: Mapping[str, Any]) -> None:
        """The run's row in the HParams table. Runs with equal columns share a row."""
        values = {
            key: value if isinstance(value, int | float) else _unicode(str(value))
            for key, value in columns.items()
        }
        trial = hashlib.sha256(ascii(sorted(values.items())).encode()).hexdigest()
        summary = hparams_pb(values, trial_id=trial[:12])
        for file in _numbered(self._file.parent)[:-1]:  # TensorBoard shows only a run's first row.
            _drop_tag(file, summary.value[0].tag)
        self._write(Event(summary=summary))

    def scalar(self, tag: str, value: float, step: int) -> None:
        """A point on a curve."""
        self._write(Event(step=step, summary=scalar_pb(tag, value)))

    def text(self, tag: str, text: str, step: int) -> None:
        """Text as it is: indented, TensorBoard's Markdown takes it for a block of code."""
        lines = [part for line in text.splitlines() for part in textwrap.wrap(line, 100) or [""]]
        block = "\n".join(f"    {line}" for line in lines)
        self._write(Event(step=step, summary=text_pb(tag, _unicode(block))))

    def image(self, tag: str, pixels: np.ndarray, step: int) -> None:
        """A grey-scale picture with values within [0, 1]."""
        grey = np.nan_to_num(np.asarray(pixels, np.float32)).clip(0, 1)
        png = io.BytesIO()
        Image.fromarray((grey * 255).round().astype(np.uint8)).save(png, "PNG")
        height, width = grey.shape
        image = Summary.Image(
            height=height, width=width, colorspace=1, encoded_image_string=png.getvalue()
        )
        self._write(Event(step=step, summary=Summary(value=[Summary.Value(tag=tag, image=image)])))

    def _write(self, event: Event) -> None:
        event.wall_time = time.time()
        with self._file.open("ab") as stream:
            RecordWriter(stream).write(event.SerializeToString())


def logged_config(folder: Path) -> dict[str, Any] | None:
    """The config of a run's latest launch, without the spaces in its strings, if it was logged."""
    return next(filter(None, map(_config_in, reversed(_numbered(folder)))), None)


def discard(folder: Path) -> None:
    """Removes the files of a run's earlier launches, and none of any other program's."""
    for file in filter(_config_in, _numbered(folder)):
        file.unlink()


def _drop_tag(file: Path, tag: str) -> None:
    """Rewrites one of our files without the events of this tag, which are among its first."""

    def has_tag(record: bytes) -> bool:
        return any(value.tag == tag for value in Event.FromString(record).summary.value)

    if any(map(has_tag, itertools.islice(RawEventFileLoader(str(file)).Load(), 4))):
        partial = file.with_name(".events.partial")
        with partial.open("wb") as stream:
            for record in itertools.filterfalse(has_tag, RawEventFileLoader(str(file)).Load()):
                RecordWriter(stream).write(record)
        partial.replace(file)


def _numbered(folder: Path) -> list[Path]:
    """The files that are named as ours are. Other programs put a time and a host in the name."""
    return sorted(folder.glob(_PREFIX + "[0-9]" * 6))


def _config_in(file: Path) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError, IndexError):
        for event in itertools.islice(LegacyEventFileLoader(str(file)).Load(), 4):
            for value in event.summary.value:
                if value.tag == CONFIG:
                    return json.loads("".join(value.tensor.string_val[0].decode().split()))
    return None


def _unicode(text: str) -> str:
    """Spells out the bytes of a file name that are not UTF-8, which a protocol buffer refuses."""
    return text.encode(errors="backslashreplace").decode()
