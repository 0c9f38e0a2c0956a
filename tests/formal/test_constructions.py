import itertools
import json
import math
from pathlib import Path

import jax
import numpy as np
import pytest

from softmax_lab import formal
from softmax_lab.errors import InputError
from softmax_lab.formal import classifiers

REFERENCE = json.loads(Path(__file__).with_name("reference_logits.json").read_text())
SHORT = ["".join(bits) for n in range(13) for bits in itertools.product("01", repeat=n)]


@pytest.fixture(autouse=True)
def _on_the_cpu():
    """Some tests apply a construction's module themselves, and a TPU only emulates float64."""
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        yield


def members(name, strings):
    if name.startswith("parity"):
        return np.array([string.count("1") % 2 == 1 for string in strings])
    return np.array([string.startswith("1") for string in strings])


@pytest.mark.parametrize("name", REFERENCE["constructions"])
@pytest.mark.thinned(2)
def test_logits_match_the_reference_in_a_batch_of_mixed_lengths(name, monkeypatch):
    monkeypatch.setattr(classifiers, "SCORES_PER_BATCH", 7 * 2**20)  # Two shapes to compile.
    expected = [logit or 0.0 for logit in REFERENCE["constructions"][name]["logits"]]
    logits = formal.construct(name).logits(REFERENCE["strings"])
    assert logits.dtype == np.float64
    np.testing.assert_allclose(logits, expected, rtol=1e-9, atol=1e-13)


@pytest.mark.parametrize(
    ("language", "arguments"),
    [
        ("parity", "c=0.3"),
        ("parity", "log_n=True, layer_norm_eps=0, eta=0.3"),
        ("first", "c=0.3"),
        ("first", "log_n=True, layer_norm_eps=1e-5"),
    ],
)
def test_exact_transformers_are_right_on_every_string_up_to_length_12(language, arguments):
    logits = formal.construct(f"{language}({arguments})").logits(SHORT)
    truth = members(language, SHORT)
    np.testing.assert_array_equal(logits > 0, truth)
    assert logits[0] == 0
    if "eta" in arguments:
        np.testing.assert_allclose(np.logaddexp(0, np.where(truth, -logits, logits))[1:], 0.3)


@pytest.mark.parametrize("length", [1, 8])
def test_rumelhart_s_network_is_right_at_its_own_length(length):
    strings = [string for string in SHORT if len(string) == length]
    logits = formal.construct(f"parity_ffnn(length={length})").logits(strings)
    np.testing.assert_array_equal(logits, members("parity", strings) - 0.5)


@pytest.mark.parametrize(
    ("arguments", "failure"),
    [("c=1", [3]), ("c=2", [8]), ("c=0.9, log_n=True", [6]), ("c=1, log_n=True", [])],
)
def test_the_flawed_first_fails_first_where_theory_says(arguments, failure):
    logits = formal.construct(f"first_flawed({arguments})").logits(SHORT)
    wrong = itertools.compress(SHORT, (logits > 0) != members("first", SHORT))
    assert [len(string) for string in wrong][:1] == failure


def test_length_10000_gives_the_closed_form_in_bounded_memory():
    (logit,) = formal.construct("first").logits(["1" + "0" * 9_999])
    assert logit == pytest.approx(math.e / (math.e + 10_000) / 2, rel=1e-9)
    largest = formal.construct("parity(layer_norm_eps=0, eta=0.01)")
    with jax.enable_x64(True):
        inputs = np.zeros((1, 10_239), np.int32), np.array([10_000], np.int32)
        compiled = classifiers._apply.lower(largest.module, largest.params, *inputs).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**28


@pytest.mark.parametrize("setting", [False, True])
def test_the_caller_s_float64_setting_is_left_alone(setting):
    with jax.enable_x64(setting):
        assert formal.construct("first").logits(SHORT).dtype == np.float64
        assert jax.config.jax_enable_x64 == setting
    assert formal.construct("first").logits([]).shape == (0,)


def test_the_caller_s_precision_device_and_mesh_are_not_used(monkeypatch):
    apply, seen = classifiers._apply, []

    def watched(*arguments):
        logits = apply(*arguments)
        seen.append((logits.devices(), apply.lower(*arguments).as_text()))
        return logits

    monkeypatch.setattr(classifiers, "_apply", watched)
    last = jax.devices()[-1]
    mesh = jax.sharding.Mesh(np.array([last]), "data")
    with jax.default_matmul_precision("bfloat16"), jax.default_device(last), jax.set_mesh(mesh):
        assert formal.construct("first").logits(SHORT)[2] > 0
    for devices, program in seen:
        products = [line for line in program.splitlines() if "dot_general" in line]
        assert devices == {jax.local_devices(backend="cpu")[0]}
        assert products and all("HIGHEST" in line for line in products)


@pytest.mark.parametrize("name", ["first_flawed", "parity_ffnn(length=2)"])
def test_a_module_ignores_padding_and_gives_nan_for_what_is_no_string(name):
    model = formal.construct(name)
    symbols = np.array([[1, 0, 0], [1, 0, -5], [2, 0, 0], [2**32 + 1, 0, 0], [1, 0, 0], [1, 0, 0]])
    lengths = np.array([2, 2, 2, 2, 4, 2**32 + 2])
    with jax.enable_x64(True):
        logits = jax.jit(lambda p: model.module.apply({"params": p}, symbols, lengths))(
            model.params
        )
        with pytest.raises(InputError, match="lengths"):
            model.module.apply({"params": model.params}, symbols, lengths[:1])
    logits = np.asarray(logits)
    assert logits[0] == logits[1] > 0 and np.isnan(logits[2:]).all()


@pytest.mark.parametrize("arguments", ["c=1e-17", "c=1000, layer_norm_eps=0", "layer_norm_eps=1e9"])
def test_a_parity_whose_margin_is_lost_to_rounding_warns(arguments):
    with pytest.warns(UserWarning, match="wrong answers"):
        formal.construct(f"parity({arguments})")


def test_the_logit_comes_from_the_weights():
    """With a counting weight of θ, the model gives the parity of round(θk)."""
    model = formal.construct("parity")
    model.params["transformer"]["layer_0"]["attention"]["key_value"]["weight"][2] *= 2
    strings = [string for string in SHORT if 0 < 2 * string.count("1") <= len(string)]
    assert (model.logits(SHORT)[np.isin(SHORT, strings)] < 0).all()


@pytest.mark.parametrize(
    ("name", "strings", "message"),
    [
        ("parity", ["10", "102"], "String 1 has '2' at position 2"),
        ("parity", ["１"], "only symbols are 0 and 1"),
        ("parity", "101", "list of strings"),
        ("parity", [101], "not a string"),
        ("first", ["0" * 100_001], "limit is 100,000"),
        ("parity_ffnn(length=3)", ["10"], "only strings of length 3"),
        ("parity(eta=0.01)", [], "needs layer norm"),
        ("parity(eta=0.7, layer_norm_eps=0)", [], "between 0 and ln 2"),
        ("first(layer_norm_eps=-1)", [], "not be negative"),
        ("first(c=0)", [], "above 0"),
        ("first(c=1e308)", [], "at most 1e300"),
        ("first_flawed(eta=0.1)", [], "Unknown argument"),
    ],
)
def test_a_mistake_is_named(name, strings, message):
    with pytest.raises(InputError, match=message):
        formal.construct(name).logits(strings)
