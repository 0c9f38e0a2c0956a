"""The training loop. It keeps one call in flight, so the device does not wait for the host."""

import contextlib
import itertools
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from softmax_lab.tasks.task import Evaluation
from softmax_lab.terminal import format_number, progress_bar
from softmax_lab.training.checkpoints import best_checkpoint, save_best, save_checkpoint
from softmax_lab.training.devices import is_writer
from softmax_lab.training.feed import Prefetcher
from softmax_lab.training.plan import Plan
from softmax_lab.training.recorder import Recorder
from softmax_lab.training.run_folder import lacks_a_score, split_replicas
from softmax_lab.training.step import RunningMetrics, State


class DivergedError(Exception):
    """The loss or the parameters of every replica stopped being finite, the last at `step`."""

    def __init__(self, step: int) -> None:
        self.step = step


class Loop:
    """Advances a state to the last step, and logs, evaluates and saves on the way."""

    def __init__(
        self, plan: Plan, state: State, advance: Callable, feed: Prefetcher, recorder: Recorder
    ) -> None:
        """`advance` is the plan's step, compiled."""
        self._plan, self._state, self._advance = plan, state, advance
        self._feed, self._recorder = feed, recorder
        self._settings, self._task = plan.trainer.settings, plan.trainer.task
        self._step, self._seconds = plan.start, recorder.summary["seconds"]
        self._logged = (self._step, self._seconds)
        # A checkpoint's score is lower where it is better.
        self._lowest, self._sign = math.inf, -1 if self._task.maximize else 1
        if (best := best_checkpoint(plan.folder.path)) and best.score is not None:
            self._note_best(best.step, best.score)
        self._clock = time.perf_counter()
        self._check = jax.jit(plan.trainer.check_params, out_shardings=plan.shardings.tally)
        self._bar = progress_bar(visible=is_writer())
        self._bar_id = self._bar.add_task(
            "", total=plan.given.steps, completed=plan.start, status=""
        )

    def run(self, stop_requested: Callable[[], bool]) -> None:
        """Trains until the last step, a request to stop or divergence."""
        try:
            with self._bar:
                self._train(stop_requested)
            if self._step == self._settings.steps:
                self._finish()
        except DivergedError as error:
            self._recorder.update(status="diverged", step=error.step, seconds=self._seconds)

    def _train(self, stop_requested: Callable[[], bool]) -> None:
        settings, in_flight = self._settings, None
        periods = (
            settings.log_every,
            settings.eval_every,
            settings.checkpoint_every,
            self._feed.period,
        )
        while self._step < settings.steps:
            start = self._step
            due = (start - start % period + period for period in periods)
            step = self._step = min(start + self._task.steps_per_call, settings.steps, *due)
            inputs = self._feed.at(start)
            self._state, tally = self._advance(self._state, inputs, np.int32(start), np.int32(step))
            if in_flight:
                self._observe(*in_flight)
            in_flight = (step, tally)

            last, stopping = step == settings.steps, stop_requested()
            evaluating = step % settings.eval_every == 0 and not last
            saving = step % settings.checkpoint_every == 0 or last or stopping
            if evaluating or saving:
                self._observe(*in_flight)
                in_flight = None
                if evaluating:
                    self._evaluate(final=False)
                if saving:
                    self._save()
                self._clock = time.perf_counter()
            if stopping:
                return

    def _observe(self, step: int, tally: RunningMetrics) -> None:
        """Waits for the call that ended at this step."""
        diverged = _diverged(tally)
        now = time.perf_counter()
        self._seconds, self._clock = self._seconds + now - self._clock, now
        self._bar.update(self._bar_id, completed=step)
        if step % self._settings.log_every == 0 or step == self._settings.steps:
            (then, before), self._logged = self._logged, (step, self._seconds)
            values = self._training_metrics(tally, step - then, self._seconds - before)
            means = self._recorder.log(step, self._seconds, values, diverged)
            loss, speed = means["train/loss"], means["train/tokens_per_second"]
            status = f"loss {format_number(loss)}, {speed:,.0f} tokens/s"
            self._bar.update(self._bar_id, status=status)

    def _evaluate(self, *, final: bool) -> Evaluation:
        params, of_best = self._state.params, final and self._task.tests_best
        if of_best:
            self._evaluate(final=False)
            if best := best_checkpoint(self._plan.folder.path):
                params = best.restore({"params": self._plan.shapes.params})["params"]
        if self._task.replicas and jax.process_count() > 1:  # Each host reads every result.
            params = jax.device_put(params, self._plan.placement.sharding())
        found = self._task.evaluate(params, final)
        diverged = _diverged(self._state.tally) | (final and lacks_a_score(found.scalars))
        self._recorder.log_evaluation(self._step, self._seconds, found, diverged)
        if self._task.best_by and not of_best:
            self._keep_if_best(
                self._sign * split_replicas(found.scalars, diverged)[0][self._task.best_by]
            )
        return found

    def _keep_if_best(self, score: float) -> None:
        if -math.inf < score < self._lowest:
            path = self._plan.folder.path
            save_best(path, self._step, self._seconds, self._parts(), score=score)
            self._note_best(self._step, score)

    def _note_best(self, step: int, score: float) -> None:
        self._lowest = score
        self._recorder.update(best={"step": step, self._task.best_by: self._sign * score})

    def _save(self) -> None:
        self._state = self._state._replace(tally=self._check(self._state, np.int32(self._step)))
        _diverged(self._state.tally)
        save_checkpoint(self._plan.folder.path, self._step, self._seconds, self._parts())
        self._recorder.update(step=self._step, seconds=self._seconds)

    def _parts(self) -> dict[str, Any]:
        """What a checkpoint holds."""
        tables = jax.tree.map(np.asarray, dict(self._task.tables))
        return self._state._asdict() | {"tally": self._state.tally._asdict(), "tables": tables}

    def _finish(self) -> None:
        found, tally = self._evaluate(final=True), self._state.tally
        training = self._training_metrics(tally, self._step, self._seconds)
        self._recorder.finish(training, found, _diverged(tally) | lacks_a_score(found.scalars))

    def _training_metrics(
        self, tally: RunningMetrics, steps: int, seconds: float
    ) -> dict[str, Any]:
        return {
            "train/loss": np.asarray(tally.loss_sum, np.float64) / np.asarray(tally.loss_count),
            "train/tokens_per_second": steps * self._task.tokens_per_step / seconds,
        }


def _diverged(tally: RunningMetrics) -> np.ndarray:
    """Which replicas have diverged, as long as one is left."""
    diverged_at = np.asarray(tally.diverged_at)
    if diverged_at.all():
        raise DivergedError(int(diverged_at.max()))
    return diverged_at > 0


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
