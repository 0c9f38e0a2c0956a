import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

from softmax_lab.tasks.translation.beam_search import beam_search

WORDS, END, LENGTH, SENTENCES = 3, 1, 4, 40
RANDOM = np.random.default_rng(0)
# For each sentence, log p(word | the two words before it): the state must follow its hypothesis.
TABLES = log_softmax(1.5 * RANDOM.normal(size=(SENTENCES, WORDS, WORDS, WORDS)), axis=-1)
LIMITS = RANDOM.integers(1, LENGTH + 1, SENTENCES)


def search(beam_size):
    def step(words, state):
        sentence, before = state
        log_probs = jnp.asarray(TABLES, jnp.float32)[sentence, before, words]
        return *jax.lax.top_k(log_probs, min(beam_size, WORDS)), (sentence, words)

    state = jnp.repeat(jnp.arange(SENTENCES), beam_size), jnp.full(SENTENCES * beam_size, END)
    options = {"beam_size": beam_size, "length": LENGTH, "end": END}
    return beam_search(step, state, jnp.asarray(LIMITS), **options).tolist()


def exhaustive(table, limit):
    def mean_log_prob(words):
        padded = END, END, *words
        return np.mean([table[padded[i : i + 3]] for i in range(len(words))])

    every = itertools.product(range(WORDS), repeat=limit)
    return max({w[: w.index(END) + 1] if END in w else w for w in every}, key=mean_log_prob)


def greedy(table, limit):
    words = [END, END]
    while len(words) == 2 or (words[-1] != END and len(words) < limit + 2):
        words.append(int(table[words[-2], words[-1]].argmax()))
    return words[2:]


@pytest.mark.parametrize(("beam_size", "oracle"), [(1, greedy), (WORDS**LENGTH, exhaustive)])
def test_a_beam_of_one_is_greedy_and_a_wide_one_is_exhaustive(beam_size, oracle):
    expected = [[*words, *[END] * LENGTH][:LENGTH] for words in map(oracle, TABLES, LIMITS)]
    assert search(beam_size) == expected
