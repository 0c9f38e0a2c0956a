import functools
import math
from pathlib import Path

import jax
import numpy as np
import pytest

import softmax_lab
from softmax_lab import heads, optim
from softmax_lab.cli.main import execute, parse
from softmax_lab.models.encoder_decoder import transformer
from softmax_lab.optim.microbatches import accumulated
from softmax_lab.tasks.config import read_settings
from softmax_lab.tasks.translation import Translator, packing
from softmax_lab.tasks.translation.inference import bleu
from softmax_lab.tasks.translation.network import TranslationNetwork, assemble
from softmax_lab.trained import evaluate
from softmax_lab.training.resuming import open_run

NUMBERS = {"one": "eins", "two": "zwei", "three": "drei", "four": "vier", "five": "fünf"}
KEY = jax.random.key(0)


def random_pairs(count, longest):
    rng = np.random.default_rng(0)
    lengths = rng.integers(0, longest, (count, 2))
    return [tuple(np.r_[rng.integers(1, 7, n), 0] for n in pair) for pair in lengths]


@functools.cache
def small_network(scaling="sqrt_d", positions="sinusoidal", head="full", layers=2):
    options = {"width": 8, "layers": layers, "heads": 2, "dropout": 0.0, "positions": positions}
    body = transformer(**options, attention={"scaling": scaling})
    network = assemble(body, 7, heads.make(head, counts=np.arange(1, 8), dim=8))
    rng, shapes = np.random.default_rng(0), jax.eval_shape(network.init, KEY)
    return network, jax.tree.map(lambda leaf: np.float32(rng.normal(0, 0.5, leaf.shape)), shapes)


log_probs = jax.jit(TranslationNetwork.log_probs)


def test_packing_keeps_each_pair_once_and_wastes_little():
    pairs = random_pairs(500, 20)
    rows = packing.pack(pairs)
    found = [
        (
            rows.source[row][rows.sources.segments[row] == segment].tolist(),
            rows.target[row][rows.targets.segments[row] == segment].tolist(),
        )
        for row, segments in enumerate(rows.targets.segments)
        for segment in range(1, segments.max() + 1)
    ]
    assert sorted(found) == sorted((a.tolist(), b.tolist()) for a, b in pairs)
    assert (rows.target >= 0).mean() > 0.8


@pytest.mark.parametrize("positions", ["sinusoidal", "rotary"])
def test_a_pairs_neighbours_in_a_row_do_not_change_its_probability(positions):
    (network, params), pairs = small_network("log_n", positions), random_pairs(4, 12)
    assert len(packing.pack(pairs).target) == 1
    together, *alone = (
        np.asarray(log_probs(network, params, packing.pack(some))).sum()
        for some in [pairs, *([pair] for pair in pairs)]
    )
    assert together == pytest.approx(sum(alone), rel=1e-5)


@pytest.mark.parametrize("positions", ["sinusoidal", "rotary"])
def test_cached_greedy_decoding_picks_what_a_full_pass_finds_likeliest(positions):
    (network, params), source = small_network("log_n", positions), np.array([3, 1, 4, 0])
    translate = jax.jit(network.translate, static_argnums=(3, 4))
    (row,) = np.asarray(translate(params, *packing.lay_out([[source]], 9), 1, 0))
    written = row[row != 0]
    assert len(written) > 3
    rows = packing.pack([(source, np.r_[written, 0])])
    variants = [rows._replace(target=np.full_like(rows.target, word)) for word in range(7)]
    each = np.concatenate([log_probs(network, params, variant) for variant in variants])
    assert each.argmax(0)[: len(written)].tolist() == written.tolist()


def test_the_hand_chained_gradient_is_that_of_the_log_likelihood_also_in_microbatches():
    network, params = small_network(head="tree", layers=1)
    rows = packing.pack(random_pairs(12, 12), multiple=3)
    tokens = (rows.target >= 0).sum(1)
    assert len(set(tokens)) == len(tokens) == 3

    def loss_and_grad(carry, rows, key):
        return *network.loss_and_grad(params, rows, key), carry

    in_parts = accumulated(loss_and_grad, 3, packing.PairRows.target_tokens)
    grads = jax.jit(lambda rows: optim.to_dense(in_parts((), rows, KEY)[1]))(rows)
    expected = jax.jit(jax.grad(lambda p: -network.log_probs(p, rows).sum() / tokens.sum()))(params)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), grads, expected)


def test_bleu_is_the_geometric_mean_of_precisions_on_the_given_tokens():
    found = bleu([["a", "b", "c", "d.", "x"]], [["a", "b", "c", "d.", "e", "f"]])
    assert found == pytest.approx(100 * math.exp(1 - 6 / 5) * (4 / 5 * 3 / 4 * 2 / 3 / 2) ** 0.25)


@pytest.fixture(scope="module")
def overrides(tmp_path_factory):
    """A small model, and a corpus of numbers that translate word by word."""
    folder, rng = tmp_path_factory.mktemp("numbers"), np.random.default_rng(0)
    for split, count in [("train", 2000), ("valid", 20), ("test", 20)]:
        lines = [rng.choice(list(NUMBERS), n, replace=False) for n in rng.integers(2, 6, count)]
        for language, spell in [("en", str), ("de", NUMBERS.get)]:
            text = "".join(" ".join(map(spell, line)) + "\n" for line in lines)
            (folder / f"{split}.{language}").write_text(text, "utf-8")
    return {
        "data.source": str(folder),
        "model": "transformer(width=32, layers=1, heads=2, dropout=0.0)",
        "steps": 150,
        "batch_size": 4,
        "learning_rate": 0.01,
        "devices": 2,
    }


@pytest.fixture(scope="module")
def trained(overrides):
    folder = Path(overrides["data.source"])
    summary = softmax_lab.train(softmax_lab.load_config("translation", overrides), folder / "run")
    return folder, summary["metrics"]


def test_a_run_learns_to_translate_and_scores_the_same_from_its_folder(trained):
    folder, metrics = trained
    text = (folder / "test.de").read_text("utf-8")
    assert metrics["test/tokens"] == len(text.split()) + text.count("\n")
    assert metrics["test/bleu"] > 90
    assert evaluate(folder / "run")["test/bleu"] == metrics["test/bleu"]
    lines = ["two five one four", "", "three one"]
    found = Translator.from_run(open_run(folder / "run")).translate(lines)
    assert found == ["zwei fünf eins vier", "", "drei eins"]


def test_a_loaded_translator_s_attention_does_not_depend_on_the_side_of_the_padding(trained):
    model = softmax_lab.load_model(trained[0] / "run")
    ids = model.encode("two five").tolist()
    left, right = model.attention([[-1, *ids], [*ids, -1]])
    np.testing.assert_allclose(left[..., 1:, 1:], right[..., :3, :3], atol=1e-6)
    np.testing.assert_allclose(right[..., :3, :3].sum(-1), 1, atol=1e-6)


def test_generate_translates_and_refuses_the_flags_of_sampling(trained, capsys):
    command = [
        "generate",
        f"--workdir={trained[0] / 'run'}",
        "--prompt=three one\ntwo five one four",
    ]
    assert execute(parse(command)) == 0
    assert capsys.readouterr().out == "drei eins\nzwei fünf eins vier\n"
    assert execute(parse([*command, "--temperature=0.5"])) == 2
    assert "takes no --temperature." in capsys.readouterr().err


def test_init_from_takes_the_weights_and_refuses_another_head(trained, overrides, tmp_path):
    folder, metrics = trained
    overrides = overrides | {"init_from": str(folder / "run"), "steps": 1, "learning_rate": 0}
    with pytest.raises(ValueError, match="other parameters"):
        softmax_lab.train(
            softmax_lab.load_config("translation", overrides | {"head": "tree"}), tmp_path / "a"
        )
    summary = softmax_lab.train(softmax_lab.load_config("translation", overrides), tmp_path / "b")
    assert summary["metrics"]["test/perplexity"] == pytest.approx(metrics["test/perplexity"])


def test_bench_is_told_the_target_sides_words(overrides):
    settings = read_settings(softmax_lab.load_config("translation", overrides))
    _, tokens, dim, vocabulary = settings.head_workload()
    assert (tokens, dim) == (4 * 64, 32)
    assert set(vocabulary().words) == {"<unk>", "<eos>", *NUMBERS.values()}


def test_a_batch_too_large_for_32_bits_is_refused(overrides, tmp_path):
    config = softmax_lab.load_config("translation", overrides | {"batch_size": 1e9})
    with pytest.raises(ValueError, match=r"does not fit in memory.*batch_size"):
        softmax_lab.train(config, tmp_path)
