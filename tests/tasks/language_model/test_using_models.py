"""Scoring, generating and fine-tuning, from Python and from the command line."""

import json
import shutil

import jax
import numpy as np
import pytest

import softmax_lab
from softmax_lab.cli.main import execute, parse
from softmax_lab.errors import InputError
from softmax_lab.tasks import build
from softmax_lab.tasks.config import read_settings
from softmax_lab.tasks.language_model import LanguageModel, decoding, pretrained
from softmax_lab.tasks.task import History
from softmax_lab.training.resuming import open_run
from softmax_lab.training.run_folder import read_rows
from tests import tiny_models
from tests.toy_task import edit

TEXT = "The quick brown fox jumps over the lazy dog, and then lies down in the sun."


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("llama")


@pytest.fixture(scope="module")
def exact(folder):
    """The float64 log-probabilities after each of some ids."""
    tensors = tiny_models.write(folder, "llama")

    def log_softmax(ids):
        logits = tiny_models.logits("llama", tensors, ids)
        return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)

    return log_softmax


@pytest.fixture(scope="module")
def model(folder, exact):
    return softmax_lab.load_model(folder)


def command(capsys, *arguments):
    code = execute(parse(list(map(str, arguments))))
    output = capsys.readouterr()
    return output.err if code else output.out


def greedy(exact, ids, length):
    """A full window of 32 tokens starts again from its newer half."""
    window, drawn = [], []
    for place in range(len(ids) + length - 1):
        window = [*(window[16:] if len(window) == 32 else window), [*ids, *drawn][place]]
        drawn += [exact(window)[-1].argmax()] if place >= len(ids) - 1 else []
    return drawn


@pytest.mark.parametrize("given", [0, 3, 20, 70])
def test_greedy_text_follows_the_exact_model_also_past_its_context(model, exact, given):
    expected = greedy(exact, model.encode(TEXT[:given]).tolist() or [tiny_models.END], 40)
    assert model.generate(TEXT[:given], 40, temperature=0, stop=False) == model.decode(expected)


def test_attention_maps_are_causal_and_unchanged_by_padding_on_either_side(model):
    left, right = np.asarray(model.attention([[-1, 5, 6, 7], [5, 6, 7, -1]]))
    np.testing.assert_allclose(left[..., 1:, 1:], right[..., :3, :3], atol=1e-5)
    np.testing.assert_allclose(np.tril(right).sum(-1)[..., :3], 1, atol=1e-5)
    assert not left[..., 0, :].any() and not left[..., 0].any()


def test_a_prompt_of_several_chunks_fills_the_cache_to_its_very_end(folder, exact, monkeypatch):
    monkeypatch.setattr(decoding, "CHUNK", 12)
    loaded = LanguageModel.from_run(pretrained.as_run(folder))
    read = decoding.reader(loaded.network, loaded.params, np.zeros((1, 1)), context=32, longest=32)
    ids = np.arange(32, dtype=np.int32)
    logits = np.asarray(loaded.params["head"]["embedding"]) @ np.asarray(read(ids[None]))[0]
    np.testing.assert_allclose(logits - np.logaddexp.reduce(logits), exact(ids)[-1], atol=1e-4)


@pytest.mark.parametrize("shortlist", [False, True])
def test_top_k_and_top_p_keep_only_the_likeliest_tokens(model, exact, shortlist, monkeypatch):
    monkeypatch.setattr(model._model.tokenizer, "continuation", lambda prompt, ids: ids[0])
    p = np.exp(exact(model.encode("ab"))[-1])
    best = np.argsort(-p)[:3]

    def drawn(**options):
        return {
            model.generate("ab", 1, seed=s, shortlist=shortlist, stop=False, **options)
            for s in range(60)
        }

    assert drawn(top_k=3) == set(best)
    assert drawn(top_k=3, top_p=(p[best[0]] + p[best[1]] / 2) / p[best].sum()) == set(best[:2])


def test_a_tokenisers_opening_token_comes_before_a_prompt_but_not_in_encode(tmp_path, model):
    tiny_models.write(tmp_path, "llama")
    name, piece = "<|endoftext|>", {"Sequence": {"id": "A", "type_id": 0}}
    template = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": name, "type_id": 0}}, piece],
        "pair": [piece, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {name: {"id": name, "ids": [tiny_models.END], "tokens": [name]}},
    }
    edit(tmp_path / "tokenizer.json", post_processor=template)
    opened, expected = softmax_lab.load_model(tmp_path), model.generate(f"{name}ab", 9, 0)
    assert len(opened.encode("ab")) == 2
    assert opened.generate("ab", 9, 0) == opened.generate(f"{name}ab", 9, 0) == expected
    assert expected != model.generate("ab", 9, 0)


def test_evaluate_gives_exact_metrics_by_position(folder, model, exact, tmp_path, capsys):
    (tmp_path / "a.txt").write_text(TEXT)
    flags = f"--pretrained={folder}", f"--text={tmp_path}/a.txt", "--config.context=6", "--json"
    metrics = json.loads(command(capsys, "evaluate", *flags))
    ids = np.array([tiny_models.END, *model.encode(TEXT)])
    rows = np.concatenate([exact(ids[:-1][start : start + 6]) for start in range(0, len(TEXT), 6)])
    nats, place = -rows[np.arange(len(TEXT)), ids[1:]], np.arange(len(TEXT)) % 6 + 1
    expected = {
        "text/perplexity": np.exp(nats.mean()),
        "text/tokens": len(TEXT),
        "text/unknown_tokens": 0,
        "text/bits_per_byte": nats.mean() / np.log(2),
    }
    for first, last in ((1, 1), (2, 2), (3, 4), (5, 6)):
        band = nats[(first <= place) & (place <= last)]
        expected[f"text/perplexity_by_position/{last}"] = np.exp(band.mean())
    assert metrics == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate"], "Name one model"),
        (["evaluate", "--workdir=a", "--pretrained=b"], "Name one model"),
        (["evaluate", "--pretrained=b", "--checkpoint=best"], "has none"),
        (["generate", "--pretrained=b", "--top_k=0"], "--top_k"),
        (["generate", "--pretrained=b", "--top_p=nan"], "--top_p"),
    ],
)
def test_flags_that_cannot_work_are_refused(arguments, message, capsys):
    assert message in command(capsys, *arguments)


def config(folder, text, **overrides):
    sizes = {"context": 16, "batch_size": 2, "devices": 1, "data.source": str(text)}
    return softmax_lab.load_config("lm_finetune", {"pretrained": str(folder)} | sizes | overrides)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    """Its validation text is unlike its training text, so a run soon gets worse on it."""
    folder = tmp_path_factory.mktemp("text")
    for name, line in {"train": "abcd ", "valid": "abcd dcba ", "test": "abcd "}.items():
        (folder / f"{name}.txt").write_text(line * 20)
    return folder


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model": "lstm(width=8)"}, "its own body"),
        ({"model.layers": 1}, "do not fit"),
        ({"data.tokenizer": "bytes"}, "its own data.tokenizer"),
        ({"tie_embeddings": True}, "untied embeddings"),
    ],
)
def test_settings_that_contradict_the_public_model_are_refused(
    folder, exact, text, overrides, message
):
    with pytest.raises(InputError, match=message):
        build(read_settings(config(folder, text, **overrides)), History(None, open_run))


def test_a_new_head_on_a_frozen_body_starts_from_the_published_body(tmp_path, text):
    tensors = tiny_models.write(tmp_path, "llama")
    head = {"head": "tree(kind=clustered)", "word_vectors": str(tmp_path), "freeze_body": True}
    task = build(read_settings(config(tmp_path, text, **head)), History(None, open_run))
    params = task.initial_params()
    assert set(task.frozen) == {"input", "body"}
    np.testing.assert_allclose(params["input"]["embedding"], tensors["model.embed_tokens.weight"])
    scale = params["body"]["transformer"]["final_norm"]["scale"]
    np.testing.assert_allclose(scale, tensors["model.norm.weight"])


def test_a_fine_tuned_run_stands_alone_and_keeps_its_best_checkpoint(tmp_path, text, capsys):
    source, run = tmp_path / "model", tmp_path / "run"
    tiny_models.write(source, "llama")
    flags = f"--pretrained={source}", f"--config.data.source={text}", "--config.context=16"
    before = json.loads(command(capsys, "evaluate", *flags, "--json"))
    pace = {"learning_rate": 0.02, "schedule": "constant", "eval_every": 20}
    softmax_lab.train(config(source, text, steps=40, **pace), run)
    shutil.rmtree(source)
    summary = softmax_lab.train(config(source, text, steps=60, **pace), run)

    rows = [row for row in read_rows(run / "metrics.jsonl") if "valid/perplexity" in row]
    lowest, step = min((row["valid/perplexity"], row["step"]) for row in rows)
    assert lowest < before["valid/perplexity"] and step < 40
    assert summary["best"] == {"step": step, "valid/perplexity": lowest}
    assert [path.name for path in (run / "best_checkpoint").iterdir()] == [str(step)]
    best = json.loads(
        command(capsys, "evaluate", f"--workdir={run}", "--checkpoint=best", "--json")
    )
    assert best["valid/perplexity"] == pytest.approx(lowest, rel=1e-5)
    assert "test/perplexity_by_position/16" in best

    last = softmax_lab.load_model(run)
    assert last.generate("abcd a", 8, temperature=0) == "bcd abcd"
    flags = f"--workdir={run}", "--prompt=abcd a", "--length=3", "--temperature=0"
    assert command(capsys, "generate", *flags) == "abcd abcd\n"
    tables = last.head_params, softmax_lab.load_model(run, checkpoint="best").head_params
    assert not jax.tree.all(jax.tree.map(np.array_equal, *tables))
    assert "is a run" in command(capsys, "generate", f"--pretrained={run}")
    shutil.rmtree(run / "best_checkpoint")
    assert "no best checkpoint" in command(capsys, "generate", flags[0], "--checkpoint=best")
