"""The formal-language and scratchpad tasks, through the one training loop."""

import math

import jax
import numpy as np
import pytest

import softmax_lab
from softmax_lab import formal, tasks
from softmax_lab.errors import InputError
from softmax_lab.tasks.config import read_settings
from softmax_lab.tasks.formal.classifier_models import MODELS
from softmax_lab.tasks.formal.length_generalization import held_out_bits, random_bits
from softmax_lab.tasks.task import History, SavedRun
from tests.data.test_flare import write as write_flare
from tests.registries import restore_afterwards

SMALL = {"replicas": 2, "train_length": 4, "test_length": 11, "test_strings": 32, "devices": 1}
SMALL |= {"inspect_length": 0}


def settings_of(config, overrides):
    return read_settings(softmax_lab.load_config(config, overrides))


def build(config, overrides, saved=None):
    return tasks.build(settings_of(config, overrides), History(None, lambda folder: saved))


def start(task):
    return jax.device_get(jax.jit(task.init)(jax.random.key(0)))


def replicate(params, count):
    return jax.tree.map(lambda leaf: np.stack([leaf] * count), params)


@pytest.mark.exhaustive
def test_first_is_learnt_and_each_seed_is_reported(tmp_path):
    overrides = SMALL | {"model.layers": 1, "steps": 500, "batch_size": 8, "learning_rate": 0.003}
    overrides |= {"attention.scaling": "ssmax", "devices": 2}
    summary = softmax_lab.train(softmax_lab.load_config("first", overrides), tmp_path)
    assert summary["replicas"]["valid/accuracy"] == [1, 1]
    bits = summary["replicas"]["test/bits"]
    assert bits[0] != bits[1] and summary["metrics"]["test/bits"] == pytest.approx(np.mean(bits))
    curve = summary["curves"]["test/bits_by_length"]
    assert list(map(int, curve)) == [4, 10, 11] and list(curve.values())[-1] == bits
    assert 0 < summary["metrics"]["attention/layer_0/entropy"] < math.log(5)
    assert summary["variants"]["attention.scaling"] == "ssmax(s=1.0)"
    events = b"".join(path.read_bytes() for path in tmp_path.rglob("events.out.*"))
    assert b"attention/layer_0/head_0" in events and b"PNG" in events

    model = softmax_lab.load_model(tmp_path, replica=1)
    tokens = np.array([model.encode("1001"), [0, 1, 1, -1]])
    assert (model.logits(tokens) > 0).tolist() == [True, False]
    maps = model.attention(tokens)  # CLS comes first.
    np.testing.assert_allclose(maps.sum(-1)[:, 0, 0], [[1] * 5, [1] * 4 + [0]], atol=1e-6)
    assert not maps[1, ..., 4].any()


@pytest.mark.exhaustive
def test_the_scratchpad_is_learnt_and_carries_over_to_longer_strings(tmp_path):
    overrides = SMALL | {"replicas": 1, "test_length": 8, "steps": 400, "learning_rate": 0.01}
    overrides |= {"model": "transformer(width=32, ffn_width=32, max_positions=8)", "batch_size": 16}
    summary = softmax_lab.train(softmax_lab.load_config("parity_scratchpad", overrides), tmp_path)
    assert summary["metrics"]["test/accuracy"] == 1
    model = softmax_lab.load_model(tmp_path)
    assert model.write([[1, 0, 1]]).tolist() == [[1, 1, 0]]
    # The position that writes parity i reads bit i.
    assert model.attention([[1, 0, 1]])[0, 0, 0, 4:].argmax(-1).tolist() == [1, 2]


def test_padding_past_the_learnt_positions_spoils_no_score(tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"{number:b},1\n" for number in range(2000, 2060)))
    table = {"model.positions": "learnt", "model.max_positions": 13, "model.layers": 1}
    task = build("first", table | {"replicas": 1, "data.source": tmp_path / "a.txt"})
    found = task.evaluate(jax.jit(jax.vmap(task.init))(jax.random.key(0)[None]), False)
    assert np.isfinite(found.scalars["test/bits"]).all()


def test_the_paper_s_model_starts_as_pytorch_s_encoder_does():
    params = start(build("first", {}))
    layer = params["transformer"]["layer_0"]
    jax.tree.map(np.testing.assert_array_equal, layer, params["transformer"]["layer_1"])
    bounds = {
        ("attention", "query"): math.sqrt(6 / (16 + 48)),
        ("attention", "key_value"): math.sqrt(6 / (16 + 48)),
        ("attention", "output"): 1 / 4,
        ("feed_forward", "hidden"): 1 / 4,
        ("feed_forward", "output"): 1 / 8,
    }
    for (sublayer, name), bound in bounds.items():
        weight, bias = (np.abs(layer[sublayer][name][key]).max() for key in ("weight", "bias"))
        assert 0.95 * bound < weight <= bound
        assert bias == 0 if sublayer == "attention" else bound / 2 < bias <= bound
    assert 0.7 < params["embedding"].std() < 1.3
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == 48 + 2 * 3280 + 17


def test_a_run_starts_from_a_construction_with_its_loss_and_finite_gradients():
    task = build("parity", SMALL | {"model": "parity(layer_norm_eps=0, eta=0.25)", "batch_size": 8})

    @jax.jit
    def step(key):
        return task.loss_and_grad((), task.init(key), (), task.batch((), key, 0), key)

    loss, grads, _ = step(jax.random.key(0))
    assert loss == pytest.approx(0.25, rel=1e-4)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(grads))


def test_a_registered_language_is_scored_and_a_diverged_replica_gets_nan(monkeypatch):
    monkeypatch.setattr(formal.LANGUAGES, "_functions", dict(formal.LANGUAGES._functions))
    formal.register_language("last", lambda bits: bits[-1])
    formal.register_language("branching", lambda bits: bool(bits[0]))
    overrides = SMALL | {"language": "last", "model": "parity_ffnn(length=4)", "test_length": 4}
    task = build("first", overrides)
    params = replicate(start(task), 2)
    params["readout"]["bias"][1] = np.nan
    found = task.evaluate(params, True).scalars
    bits = held_out_bits(settings_of("first", overrides), "test", 4)
    right = bits.sum(1) % 2 == bits[:, -1]
    np.testing.assert_allclose(found["test/accuracy"], [right.mean(), np.nan])
    expected = np.log2(1 + np.exp(np.where(right, -0.5, 0.5))).mean()
    np.testing.assert_allclose(found["test/bits"], [expected, np.nan])
    with pytest.raises(InputError, match="one truth value"):
        build("first", {"language": "branching"})


def test_strings_from_a_file_keep_their_own_lengths_and_labels(tmp_path):
    strings = [format(number, "b")[1:] for number in range(2, 62)]
    (tmp_path / "a.txt").write_text("".join(f"{s} {s.count('1') % 2}\n" for s in strings))
    task = build("first", {"data.source": tmp_path / "a.txt", "model": "parity", "batch_size": 64})
    symbols, lengths, labels = jax.jit(task.batch)(task.constants, jax.random.key(0), 0)
    assert len(set(lengths.tolist())) > 2
    np.testing.assert_array_equal(np.sum(symbols, 1) % 2, labels)
    found = task.evaluate(replicate(start(task), 1), False).scalars
    assert found["valid/accuracy"] == found["test/accuracy"] == 1


def test_init_from_gives_each_replica_its_own_weights():
    overrides = SMALL | {"model": "first"}
    params = replicate(start(build("first", overrides)), 2)
    params["embedding"][1] *= 2
    saved = SavedRun(settings_of("first", overrides), params, {}, {}, {})
    overrides |= {"init_from": "earlier"}
    jax.tree.map(
        np.testing.assert_array_equal, build("first", overrides, saved).initial_params, params
    )
    with pytest.raises(InputError, match="set replicas=2"):
        build("first", overrides | {"replicas": 3}, saved)
    with pytest.raises(InputError, match="do not fit"):
        build("first", overrides | {"model": "parity"}, saved)


def test_position_ids_that_no_scheme_reads_get_a_warning():
    overrides = {"position_ids": "consecutive", "model.max_positions": 500}
    build("parity_scratchpad", overrides | {"model.positions": "rotary"})
    with pytest.warns(UserWarning, match="position_ids has no effect"):
        build("parity_scratchpad", overrides | {"model.positions": "none"})


def test_random_bits_are_fair_and_independent():
    bits = np.asarray(jax.jit(random_bits, static_argnums=(1, 2))(jax.random.key(0), 4000, 70))
    np.testing.assert_allclose((2 * bits.T - 1) @ (2 * bits - 1) / 4000, np.eye(70), atol=0.08)


def batch_of(task):
    return jax.device_get(jax.jit(task.batch)(task.constants, jax.random.key(0), 0))


def test_an_lstm_learns_parity_from_a_range_of_lengths_and_carries_it_over(tmp_path):
    overrides = SMALL | {"model": "lstm(width=16)", "steps": 300, "train_length": 10}
    overrides |= {"test_length": 30, "learning_rate": 0.03}
    summary = softmax_lab.train(softmax_lab.load_config("formal", overrides), tmp_path)
    assert summary["replicas"]["test/accuracy"] == [1, 1]


@pytest.mark.parametrize("model", ["lstm(dropout=0.5)", "causal_transformer(layers=1)"])
def test_a_model_reads_the_last_symbol_ignores_padding_and_drops_out_only_in_training(model):
    module = MODELS.build(model, alphabet="abc", lengths=[0, 4])
    symbols = np.array([[1, 2, 0, 0], [1, 2, 1, 2], [1, 1, 0, 0], [2, 2, 2, 2]])

    @jax.jit
    def logits(key):
        lengths, variables = np.array([2, 2, 2, 0]), module.init(key, symbols)
        dropped = module.apply(variables, symbols, lengths, train=True, rngs={"dropout": key})
        alone = module.apply(variables, symbols[:1, :2])
        return module.apply(variables, symbols, lengths), alone, dropped

    padded, alone, dropped = jax.device_get(logits(jax.random.key(0)))
    np.testing.assert_allclose(padded[:2], alone[0], atol=1e-6)
    assert abs(padded[2] - padded[0]) > 1e-4 and np.isfinite(padded[3])
    assert np.abs(dropped - padded).max() > 1e-3


def test_learnt_values_and_the_zeros_among_visible_weights_are_logged():
    attention = {"attention.scaling": "ssmax(s=(0.0, 1e4))", "attention.normalizer": "sparsemax"}
    sizes = {"model": "causal_transformer(layers=1, positions=none)"}
    sizes |= {"min_train_length": None, "test_length": 4, "test_strings": 8}
    task = build("formal", SMALL | attention | sizes | {"inspect_length": 4})
    found = task.evaluate(replicate(start(task), 1), True)
    assert [found.scalars[f"attention/layer_0/scaling_s/head_{h}"] for h in (0, 1)] == [0, 1e4]
    # Of the n keys that a query sees, one head weighs all alike, and the other only one.
    n = np.arange(1, 6)
    for name, expected in {"zero_share": 1 - 1 / n, "entropy": np.log(n)}.items():
        curve = found.curves[f"attention/layer_0/{name}_by_length"]
        assert curve[4] == pytest.approx(expected.mean() / 2, abs=1e-4)


def test_a_user_s_majority_wins_and_gets_exact_strings_over_a_range_of_lengths(monkeypatch):
    restore_afterwards(monkeypatch)

    def at_least_half_are_c(string):
        return 2 * (string == 2).sum() >= len(string)

    with pytest.warns(UserWarning, match="replaces the built-in"):
        formal.register_language("majority", at_least_half_are_c, alphabet="abc")
    overrides = {"language": "majority", "min_train_length": 0, "train_length": 4, "batch_size": 99}
    symbols, lengths, labels = batch_of(build("formal", overrides))
    assert set(lengths) == {0, 1, 2, 3, 4} and set(symbols.flat) == {0, 1, 2}
    rows = zip(symbols, lengths, strict=True)
    assert labels.tolist() == [at_least_half_are_c(row[:length]) for row, length in rows]


def test_a_user_s_sampler_gets_the_options_and_gives_balanced_labels(monkeypatch):
    restore_afterwards(monkeypatch)

    def runs(key, length, width, *, count):
        return np.arange(width) // (length // count), length - length % count

    def is_runs(string, length, *, count=2):
        member, fitting = runs(None, length, len(string), count=count)
        return (fitting == length) & (string == member).all(where=np.arange(len(string)) < length)

    formal.register_language("runs", is_runs, alphabet=("aa", "b", "c"), sampler=runs)
    formal.register_language("unpaired", is_runs, sampler=lambda key, length, width: length)
    overrides = {"language": "runs(count=3)", "min_train_length": 3, "train_length": 7}
    overrides |= {"batch_size": 64}
    symbols, lengths, labels = batch_of(build("formal", overrides))
    texts = np.array(["".join(map(str, s[:n])) for s, n in zip(symbols, lengths, strict=True)])
    assert set(texts[labels]) == {"012", "001122"} and labels.mean() == 0.5
    assert not set(texts[~labels]) & {"012", "001122"}
    with pytest.raises(InputError, match="into a pair"):
        build("formal", {"language": "unpaired"})
    with pytest.raises(InputError, match=r"fn\(string, length\)"):
        formal.register_language("exact", lambda string: True, sampler=runs)


@pytest.mark.parametrize("config", ["first", "parity", "formal"])
def test_each_config_takes_a_flare_folder(tmp_path, config):
    task = build(config, {"data.source": write_flare(tmp_path)})
    assert task.facts["alphabet"] == ["(0", "(1", ")0", ")1"]


def test_flare_s_long_validation_set_and_each_bin_of_the_curve_are_scored_apart(tmp_path):
    write_flare(tmp_path, "1\n\n1 1 0\n0 1 0\n", "1\n0\n0\n1\n")
    (tmp_path / "datasets/validation-long/labels.txt").write_text("0\n0\n0\n1\n")
    (tmp_path / "datasets/test/labels.txt").write_text("1\n0\n1\n1\n")
    task = build("formal", {"data.source": tmp_path, "model": "parity", "inspect_length": 0})
    found = task.evaluate(replicate(start(task), 1), True)
    accuracies = [found.scalars[f"{split}accuracy"] for split in ("valid/", "valid/long_", "test/")]
    assert accuracies == [1, 0.75, 0.75]
    assert found.curves["test/accuracy_by_length"] == {1: 1, 4: 0.5}


@pytest.mark.parametrize(
    ("config", "overrides", "message"),
    [
        ("formal", {"min_train_length": 41}, "from 0 to train_length=40"),
        ("formal", {"language": "dyck", "test_length": 1}, "at least 2"),
        ("formal", {"language": "dyck(kinds=0)"}, "from 1 to 128"),
        ("formal", {"language": "dyck", "model": "parity"}, "reads bits"),
        ("formal", {"data.source": "a.txt", "language": "dyck"}, "^language does not apply"),
        ("first", {"language": "parityy"}, "Did you mean 'parity'"),
        ("first", {"test_length": 100_001}, "at most 100,000"),
        ("first", {"replicas": 0}, "at least 1"),
        ("first", {"model": "feed_forward"}, "only strings of length 10"),
        ("first", {"model": "first", "attention.scaling": "log_n"}, "does not apply"),
        ("first", {"model.positions": "learnt", "test_length": 2000}, "max_positions=2001"),
        ("first", {"model": "feed_forward(width=1e30)"}, "width must be at most"),
        ("first", {"model": "parity_ffnn(length=1e9)"}, "from 1 to 10,000"),
        ("parity_scratchpad", {"model.max_positions": 1e10}, "at most 16,777,216"),
        ("first", {"init_from": "parity(c=2)"}, "set model="),
        ("first", {"data.encoding": "gbk"}, "set data.source"),
        ("first", {"data.source": "a.txt", "test_length": 5}, "test_length does not apply"),
        ("parity_scratchpad", {"test_length": 5000}, "max_positions=5000"),
        ("parity_scratchpad", {"position_ids": "coupled"}, "Did you mean 'uncoupled'"),
    ],
)
def test_a_mistake_is_named(config, overrides, message):
    with pytest.raises(InputError, match=message):
        build(config, overrides)
