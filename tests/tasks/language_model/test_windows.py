import jax.numpy as jnp
import numpy as np
import pytest

from softmax_lab.tasks.language_model import windows


@pytest.mark.parametrize("seed", range(20))
def test_evaluation_predicts_every_token_once_from_those_before_it(seed):
    rng = np.random.default_rng(seed)
    size, context, history = int(10 ** rng.uniform(0, 5)), rng.integers(1, 70), rng.integers(4)
    tokens = np.arange(1, size + 1, dtype=np.int32)
    inputs, targets = (
        np.concatenate(parts).swapaxes(0, 1)
        for parts in zip(*windows.evaluation_windows(tokens, context, history, 0), strict=True)
    )
    real = targets >= 0
    np.testing.assert_array_equal(targets[real], tokens)
    for back in range(history + 1):
        earlier = inputs[..., history - back :][..., :context]
        np.testing.assert_array_equal(earlier[real], np.maximum(tokens - 1 - back, 0))


def test_training_rows_continue_their_last_window_and_an_epoch_covers_the_text():
    tokens = jnp.arange(103)
    batches = np.stack(
        [windows.read(tokens, windows.consecutive_starts(103, 4, 5, s), 5, 2) for s in range(6)]
    )
    assert (np.diff(batches) % 103 == 1).all()
    assert set(batches[..., 3:].ravel()) == set(range(103))
    np.testing.assert_array_equal(batches[1:, :3, 2], batches[:-1, :3, -1])


def test_late_steps_in_a_huge_corpus_do_not_overflow():
    size, step = 2_000_000_000, 1_999_999_999
    starts = windows.consecutive_starts(size, 4, 1, jnp.int32(step))
    assert starts.tolist() == [(step + row * size // 4) % size for row in range(4)]
