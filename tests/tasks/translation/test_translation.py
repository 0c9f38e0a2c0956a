import math

import jax
import numpy as np
import pytest

import softmax_lab
from softmax_lab import heads, optim
from softmax_lab.cli.main import execute, parse
from softmax_lab.models.encoder_decoder import transformer
from softmax_lab.tasks.translation import Translator, packing
from softmax_lab.tasks.translation.inference import bleu
from softmax_lab.tasks.translation.network import Network, assemble
from softmax_lab.training.run import evaluate
from softmax_lab.training.saved_run import open_run

NUMBERS = {"one": "eins", "two": "zwei", "three": "drei", "four": "vier", "five": "fünf"}
KEY = jax.random.key(0)


def random_pairs(count, longest):
    rng = np.random.default_rng(0)
    lengths = rng.integers(0, longest, (count, 2))
    return [tuple(np.r_[rng.integers(1, 7, n), 0] for n in pair) for pair in lengths]


def small_network(scaling="sqrt_d", positions="sinusoidal", head="full"):
    body = transformer(
        width=8, heads=2, dropout=0.0, positions=positions, attention={"scaling": scaling}
    )
    network = assemble(body, 7, heads.make(head, counts=np.arange(1, 8), dim=8))
    return network, jax.jit(network.init)(KEY)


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
    log_probs = jax.jit(lambda rows: network.log_probs(params, rows).sum())
    assert len(packing.pack(pairs).target) == 1
    alone = sum(log_probs(packing.pack([pair])) for pair in pairs)
    assert log_probs(packing.pack(pairs)) == pytest.approx(float(alone), rel=1e-5)


@pytest.mark.parametrize("positions", ["sinusoidal", "rotary"])
def test_cached_greedy_decoding_picks_what_a_full_pass_finds_likeliest(positions):
    (network, params), source = small_network("log_n", positions), np.array([3, 1, 4, 0])
    translate = jax.jit(network.translate, static_argnums=(3, 4))
    (row,) = np.asarray(translate(params, *packing.lay_out([[source]], 9), 1, 0))
    written = row[row != 0]
    assert len(written) > 3
    rows = packing.pack([(source, np.r_[written, 0])])
    log_probs = jax.jit(lambda word: network.log_probs(params, rows._replace(target=word)))
    each = np.stack([log_probs(np.full_like(rows.target, word))[0] for word in range(7)])
    assert each.argmax(0)[: len(written)].tolist() == written.tolist()


def test_the_hand_chained_gradient_is_that_of_the_log_likelihood():
    (network, params), rows = small_network(head="tree"), packing.pack(random_pairs(9, 12))
    _, grads = jax.jit(Network.loss_and_grad)(network, params, rows, KEY)
    tokens = (rows.target >= 0).sum()
    expected = jax.jit(jax.grad(lambda p: -network.log_probs(p, rows).sum() / tokens))(params)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), optim.to_dense(grads), expected
    )


def test_bleu_is_the_geometric_mean_of_precisions_on_the_given_tokens():
    found = bleu([["a", "b", "c", "d.", "x"]], [["a", "b", "c", "d.", "e", "f"]])
    assert found == pytest.approx(100 * math.exp(1 - 6 / 5) * (4 / 5 * 3 / 4 * 2 / 3 / 2) ** 0.25)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run that has learnt to translate numbers word by word."""
    folder, rng = tmp_path_factory.mktemp("numbers"), np.random.default_rng(0)
    for split, count in [("train", 2000), ("valid", 20), ("test", 20)]:
        lines = [rng.choice(list(NUMBERS), n, replace=False) for n in rng.integers(2, 6, count)]
        for language, spell in [("en", str), ("de", NUMBERS.get)]:
            text = "".join(" ".join(map(spell, line)) + "\n" for line in lines)
            (folder / f"{split}.{language}").write_text(text, "utf-8")
    overrides = {
        "data.source": str(folder),
        "model": "transformer(width=32, layers=1, heads=2, dropout=0.0)",
        "steps": 400,
        "batch_size": 4,
        "learning_rate": 0.01,
        "devices": 2,
    }
    summary = softmax_lab.train(softmax_lab.load_config("translation", overrides), folder / "run")
    return folder, overrides, summary["metrics"]


def test_a_run_learns_to_translate_and_scores_the_same_from_its_folder(trained):
    folder, _, metrics = trained
    text = (folder / "test.de").read_text("utf-8")
    assert metrics["test/tokens"] == len(text.split()) + text.count("\n")
    assert metrics["test/bleu"] > 90
    assert evaluate(folder / "run")["test/bleu"] == metrics["test/bleu"]
    lines = ["two five one four", "", "three one"]
    found = Translator.from_run(open_run(folder / "run")).translate(lines)
    assert found == ["zwei fünf eins vier", "", "drei eins"]


def test_generate_translates_and_refuses_the_flags_of_sampling(trained, capsys):
    command = ["generate", f"--workdir={trained[0] / 'run'}", "--prompt=three one"]
    assert execute(parse(command)) == 0
    assert capsys.readouterr().out == "drei eins\n"
    assert execute(parse([*command, "--temperature=0.5"])) == 2
    assert "takes no --length, --temperature" in capsys.readouterr().err


def test_init_from_takes_the_weights_and_refuses_another_head(trained, tmp_path):
    folder, overrides, metrics = trained
    overrides = overrides | {"init_from": str(folder / "run"), "steps": 1, "learning_rate": 0}
    with pytest.raises(ValueError, match="other parameters"):
        softmax_lab.train(
            softmax_lab.load_config("translation", overrides | {"head": "tree"}), tmp_path / "a"
        )
    summary = softmax_lab.train(softmax_lab.load_config("translation", overrides), tmp_path / "b")
    assert summary["metrics"]["test/perplexity"] == pytest.approx(metrics["test/perplexity"])
