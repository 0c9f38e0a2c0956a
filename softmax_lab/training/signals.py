"""Turns SIGTERM and Ctrl-C into a request to stop at the next step."""

import contextlib
import itertools
import signal
import threading
from collections.abc import Callable, Iterator

import jax
from jax.experimental import multihost_utils

_polls = itertools.count()


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Yields a function that tells whether to stop. All hosts get the same answers from it.

    A second Ctrl-C raises `KeyboardInterrupt`. A second SIGTERM does not: schedulers repeat it.
    """
    received: list[int] = []
    several_hosts = jax.process_count() > 1

    def note(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        if several_hosts:
            signal.raise_signal(signal.SIGTERM)

    def requested() -> bool:
        if several_hosts:
            return multihost_utils.reached_preemption_sync_point(next(_polls))
        return bool(received)

    # With several hosts JAX owns SIGTERM, and agrees with the others on the step to stop at.
    numbers = [signal.SIGINT] if several_hosts else [signal.SIGINT, signal.SIGTERM]
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                stack.callback(signal.signal, number, signal.signal(number, note))
        yield requested
