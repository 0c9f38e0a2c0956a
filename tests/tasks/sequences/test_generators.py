"""Each generator's targets, against a plain Python solution of the tokens that it drew."""

import jax
import numpy as np
import pytest

from softmax_lab.errors import InputError
from softmax_lab.tasks.sequences import drawing

COUNT = 200


def examples(generator, length, train):
    draw = jax.jit(lambda key: drawing.draw(generator, key, COUNT, length, train=train))
    return jax.device_get(draw(jax.random.key(0)))


@pytest.mark.parametrize(("train", "sizes"), [(True, {5, 6, 7, 8}), (False, {8})])
def test_max_retrieval_asks_for_the_class_of_the_highest_real_item(train, sizes):
    drawn = examples("max_retrieval", 8, train)
    for tokens, features, targets in zip(drawn.tokens, drawn.features, drawn.targets, strict=True):
        items = [(p, token) for (p,), token in zip(features, tokens, strict=True) if token >= 0]
        assert targets.tolist() == [max(items)[1]]
    assert set((drawn.tokens >= 0).sum(1)) == sizes and set(drawn.targets.flat) == set(range(10))


@pytest.mark.parametrize(("train", "sizes"), [(True, {2, 3, 4, 5, 6}), (False, {6})])
def test_recall_asks_for_the_values_of_different_stored_keys(train, sizes):
    drawn, seen_sizes = examples("recall(keys=7, values=3)", 16, train), set()
    for tokens, targets in zip(drawn.tokens.tolist(), drawn.targets.tolist(), strict=True):
        stored, queries = [token for token in tokens[:12] if token >= 0], tokens[12:]
        table = dict(zip(stored[::2], stored[1::2], strict=True))
        assert 2 * len(table) == len(stored) and set(table.values()) <= {0, 1, 2}
        assert targets == [table[key] if key >= 0 else -1 for key in queries]
        assert len(set(queries) - {-1}) == min(len(table), 4)
        # Padding stands only at the two ends, where it changes no distance.
        assert tokens[12 - len(stored) : 12] == stored and queries[0] >= 0
        seen_sizes.add(len(table))
    assert seen_sizes == sizes and set(drawn.tokens[:, 10]) == set(range(3, 10))


@pytest.mark.parametrize(
    ("name", "order", "train", "sizes"),
    [("copy", 1, True, {1, 2, 3, 4}), ("copy", 1, False, {4}), ("reverse", -1, True, {1, 2, 3, 4})],
)
def test_each_symbol_of_the_answer_is_asked_for_before_it_is_shown(name, order, train, sizes):
    drawn = examples(name, 4, train)
    for tokens, targets in zip(drawn.tokens.tolist(), drawn.targets.tolist(), strict=True):
        string = [symbol for symbol in targets if symbol >= 0]
        padding = [-1] * (4 - len(string))
        assert tokens == [*padding, 32, *string[::order], 32, *string[:-1], *padding]
        assert targets == string + padding
    assert set((drawn.targets >= 0).sum(1)) == sizes and drawn.whole


def test_subsets_shrink_the_alphabet_of_training_strings_only():
    train, test = (examples("copy(shortest=300, subsets=True)", 300, x) for x in (True, False))
    sizes = np.array([len(set(string)) for string in train.targets])
    # The median of a log-uniform size from 4 to 32 is their geometric mean, 11.3.
    assert sizes.min() == 4 and sizes.max() > 29 and 9 <= np.median(sizes) <= 13
    assert set(train.targets[sizes < 8].flat) == set(range(32))
    assert min(len(set(string)) for string in test.targets) >= 30


def test_flip_flop_asks_for_the_last_written_bit_at_each_read():
    drawn, (write, read, ignore) = examples("flip_flop", 64, False), (2, 3, 4)
    for tokens, targets in zip(drawn.tokens.tolist(), drawn.targets.tolist(), strict=True):
        memory, wanted = None, []
        for instruction, bit in zip(tokens[::2], tokens[1::2], strict=True):
            memory = bit if instruction == write else memory
            assert instruction != read or bit == memory
            wanted += [memory if instruction == read else -1, -1]
        assert targets == wanted and tokens[0] == write and tokens[-2] == read
    shares = [np.mean(drawn.tokens[:, 2:-2:2] == token) for token in (write, read, ignore)]
    assert shares == pytest.approx([0.1, 0.1, 0.8], abs=0.015)


@pytest.mark.parametrize(
    ("generator", "lengths", "message"),
    [
        ("recall(keys=100)", [16, 1024], "generator.keys=384"),
        ("recall", [4], "at least 5"),
        ("max_retrieval", [4], "generator.shortest must be from 1 to 4"),
        ("copy(symbols=1)", [4], "from 2 to"),
        ("flip_flop", [9], "an even length"),
    ],
)
def test_sizes_that_cannot_be_drawn_are_refused(generator, lengths, message):
    with pytest.raises(InputError, match=message):
        drawing.checked_shapes(generator, lengths, lengths[0])
