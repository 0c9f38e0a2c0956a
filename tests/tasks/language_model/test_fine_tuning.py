"""Fine-tuning on answers, using the result, and taking it to transformers' format."""

import json

import jax
import numpy as np
import pytest
import scipy.special
from safetensors.numpy import load_file

import softmax_lab
from softmax_lab.cli.main import execute, parse
from softmax_lab.errors import InputError
from softmax_lab.models.pretrained import export
from softmax_lab.trained import evaluate
from softmax_lab.training.run_folder import read_rows
from tests import tiny_models
from tests.tiny_models import END

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}|{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
PAIRS = [("a", "xy"), ("bb", "z"), ("ccc", "xyz")]


def talk(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def exact(tensors, ids, family="llama"):
    return scipy.special.log_softmax(tiny_models.logits(family, tensors, ids), -1)


def weights_in(folder):
    files = folder.glob("*.safetensors")
    return {name: np.float64(x) for file in files for name, x in load_file(file).items()}


@pytest.fixture(scope="module")
def public(tmp_path_factory):
    folder = tmp_path_factory.mktemp("public")
    tiny_models.write(folder, "llama")
    bar = softmax_lab.load_model(folder).encode("|").item()
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [END, bar]}))
    return folder


@pytest.fixture(scope="module")
def model(public):
    return softmax_lab.load_model(public)


@pytest.fixture(scope="module")
def config(public, tmp_path_factory):
    data = tmp_path_factory.mktemp("data")
    for split, pairs in {
        "train": [*PAIRS * 4, ("d", "e" * 40)],
        "valid": PAIRS,
        "test": PAIRS,
    }.items():
        rows = (json.dumps({"messages": talk(*pair)}) for pair in pairs)
        (data / f"{split}.jsonl").write_text("\n".join(rows))
    keys = {"pretrained": str(public), "head": "full", "context": 32, "batch_size": 4, "steps": 40}
    keys |= {"learning_rate": 0.03, "log_every": 1, "devices": 1, "data": {"source": str(data)}}
    return {"task": "language_model", **keys}


@pytest.fixture(scope="module")
def run(config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return folder, softmax_lab.train(config, folder)


def test_a_tuned_model_answers_stops_and_exports_what_it_was_scored_with(run, tmp_path, capsys):
    folder, summary = run
    assert (summary["splits"]["train"]["examples"], summary["splits"]["train"]["cut"]) == (13, 1)
    tuned = softmax_lab.load_model(folder)
    assert tuned.chat([talk(*pair)[:1] for pair in PAIRS], 8, 0) == [a for _, a in PAIRS]
    assert tuned.generate("u:bb|a:", 3, 0, stop=False).startswith("z|")
    flags = f"--workdir={folder}", "--prompt=a", "--chat", "--temperature=0"
    assert execute(parse(["generate", *flags])) == 0 and capsys.readouterr().out == "xy\n"

    assert execute(parse(["export", f"--workdir={folder}", f"--to={tmp_path}"])) == 0
    assert len({file.stat().st_mode for file in tmp_path.iterdir()}) == 1
    nats = []
    for question, answer in PAIRS:
        ids = tuned.encode(f"u:{question}|a:{answer}|")
        own = exact(weights_in(tmp_path), ids[:-1])[np.arange(len(ids) - 1), ids[1:]]
        nats += list(-own[-len(answer) - 1 :])
    assert summary["metrics"]["test/tokens"] == len(nats)
    assert summary["metrics"]["test/perplexity"] == pytest.approx(np.exp(np.mean(nats)), rel=1e-4)
    assert softmax_lab.load_model(tmp_path).chat(talk("bb", "")[:1], 8, 0) == "z"


@pytest.mark.slow
def test_sharded_weights_and_microbatches_give_the_losses_of_one_device(config, run, tmp_path):
    keys = config | {"steps": 3, "devices": 4, "weight_shards": 4}
    softmax_lab.train(keys, tmp_path)
    softmax_lab.train(
        keys | {"steps": 5, "devices": 2, "weight_shards": 2, "microbatches": 2}, tmp_path
    )
    one, split = (
        [row["train/loss"] for row in read_rows(own / "metrics.jsonl") if "train/loss" in row]
        for own in (run[0], tmp_path)
    )
    np.testing.assert_allclose(split, one[:5], rtol=1e-3)
    shardings = json.loads((tmp_path / "checkpoints/3/arrays/_sharding").read_text()).values()
    assert sum('"partition_spec": ["weights"' in own for own in shardings) == 3 * (2 + 2 * 6)


@pytest.mark.parametrize("family", ["gpt2", "qwen2", "gemma3_text"])
def test_an_export_holds_the_published_tensors(family, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "SHARD_BYTES", 10_000)
    tensors = tiny_models.write(tmp_path / "public", family)
    for _ in range(2):  # An export replaces an earlier one.
        softmax_lab.load_model(tmp_path / "public").save_pretrained(tmp_path / "copy")
    copy = weights_in(tmp_path / "copy")
    assert copy.keys() == tensors.keys()
    assert all(np.allclose(copy[name], tensors[name], atol=1e-6) for name in tensors)
    softmax_lab.load_model(tmp_path / "copy")


@pytest.mark.parametrize(
    "override", [{"attention.normalizer": "entmax"}, {"model.positions.stretch": "linear"}]
)
def test_what_transformers_cannot_express_is_refused_by_name(public, override, tmp_path):
    with pytest.raises(InputError, match=f"cannot express .*{next(iter(override.values()))}"):
        softmax_lab.load_model(public, override).save_pretrained(tmp_path / "new")
    assert not any(tmp_path.iterdir())


def test_an_export_overwrites_nothing_else(model, public):
    with pytest.raises(InputError, match="which no export wrote"):
        model.save_pretrained(public)


def test_apply_is_pure_and_keeps_padding_and_packed_rows_apart(model, public):
    first, second = model.encode("hello"), model.encode("you")
    ids, segments = np.array([[-1, *first, *second, -1]]), np.array([[0] * 6 + [7] * 4])

    def log_probs(params):
        return model.head.log_softmax(
            model.head_params_of(params), model.apply(params, ids, segments)
        )

    expected = np.concatenate([exact(weights_in(public), own) for own in (first, second)])
    np.testing.assert_allclose(jax.jit(log_probs)(model.params)[0, 1:-1], expected, atol=1e-4)
    grads = jax.jit(jax.grad(lambda params: log_probs(params)[0, -2, 5]))(model.params)
    assert set(np.flatnonzero(np.any(grads["input"]["embedding"], axis=1))) == set(second)

    flat = model.with_params(jax.tree.map(np.zeros_like, model.params))
    assert flat.log_likelihood([("a", "bc")]) == pytest.approx(-2 * np.log(tiny_models.VOCAB))
    with pytest.raises(InputError, match="not absent"):
        model.with_params(model.params | {"body": {}})


def test_a_batch_of_prompts_is_continued_as_each_is_alone(model):
    prompts = ["a", "", "a longer one", "abc", "so long that it passes the context"]
    assert model.generate(prompts, 6, 0) == [model.generate(own, 6, 0) for own in prompts]


def test_log_likelihood_sums_the_continuations_tokens(model, public):
    pairs, expected = [("ab", "cde"), ("", "x"), ("a", ""), ("q" * 40, "rs")], []
    for context, continuation in pairs:
        ids = np.array([END] * (not context) + [*model.encode(context + continuation)])[-33:]
        own = exact(weights_in(public), ids)[np.arange(len(ids) - 1), ids[1:]]
        expected.append(own[len(own) - len(continuation) :].sum())
    np.testing.assert_allclose(model.log_likelihood(pairs), expected, atol=1e-4)


@pytest.mark.parametrize("stride", [1, 4])
def test_overlapping_windows_score_each_token_once(model, public, stride, tmp_path, capsys):
    (tmp_path / "a.txt").write_text(text := "overlapping windows")
    flags = f"--pretrained={public}", f"--text={tmp_path}/a.txt", "--config.context=6", "--json"
    assert (
        execute(parse(["evaluate", *flags, f"--stride={stride}", "--config.microbatches=16"])) == 0
    )
    ids, nats = np.array([END, *model.encode(text)]), []
    for place in range(len(text)):
        start = max(0, (place - 6) // stride + 1) * stride
        nats.append(-exact(weights_in(public), ids[start : place + 1])[-1, ids[place + 1]])
    found = json.loads(capsys.readouterr().out)
    assert found["text/tokens"] == len(text)
    assert found["text/perplexity"] == pytest.approx(np.exp(np.mean(nats)), rel=1e-4)


def test_a_stride_does_not_apply_to_examples(run):
    with pytest.raises(InputError, match="scored whole"):
        evaluate(run[0], stride=4)
