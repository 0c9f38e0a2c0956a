"""Scoring and generating with a public model, against transformers on the same weights.

    python -m experiments.speed.pretrained

Both compute in float32. Each library runs in a process of its own, so that its peak memory is its
own, and the two take turns. transformers has its default attention (PyTorch's fused kernel) and
cache. To score is to give each of 2,048 tokens' log-probability, in windows as long as the model
takes. To generate is to continue a short prompt greedily.
"""

import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from experiments.sizes import TOY, size

TOKENS, LENGTH, ROUNDS = size((2048, 32, 3), toy=(32, 2, 1))
PROMPT = "The state of the union is"

_works: dict[str, Callable[[], Any]] = {}
"""In a library's own process, what it can be asked to do."""


def start_ours(source: str, windows: np.ndarray) -> None:
    import softmax_lab

    model = softmax_lab.load_model(source)

    def score() -> float:
        hidden = model.hidden(windows[:, :-1])
        return -float(model.head.log_prob(model.head_params, hidden, windows[:, 1:]).mean())

    _works["score"] = score
    _works["generate"] = lambda: model.generate(PROMPT, LENGTH, temperature=0, stop=False)
    _works["shortlist"] = lambda: model.generate(
        PROMPT, LENGTH, temperature=0, stop=False, shortlist=True
    )


def start_theirs(source: str, windows: np.ndarray) -> None:
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(source)
    ids, prompt = torch.tensor(windows).long(), tokenizer(PROMPT, return_tensors="pt").input_ids

    def score() -> float:
        logits = model(ids[:, :-1], use_cache=False).logits
        return float(torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten()))

    def generate() -> str:
        options = {"max_new_tokens": LENGTH, "do_sample": False, "eos_token_id": None}
        return tokenizer.decode(model.generate(prompt, **options)[0, prompt.shape[1] :])

    _works.update(score=torch.inference_mode()(score), generate=torch.inference_mode()(generate))


def timed(work: str) -> tuple[float, Any, float]:
    """The work's seconds, its result, and the process's peak megabytes so far."""
    start = time.perf_counter()
    result = _works[work]()
    seconds = time.perf_counter() - start
    status = Path("/proc/self/status").read_text()
    return seconds, result, int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def compare(source: str, windows: np.ndarray) -> dict[str, Any]:
    """Each library's median time and its memory. Different results are an error."""
    spawn, found = multiprocessing.get_context("spawn"), dict[str, Any]()
    with (
        ProcessPoolExecutor(1, spawn, start_ours, (source, windows)) as ours,
        ProcessPoolExecutor(1, spawn, start_theirs, (source, windows)) as theirs,
    ):
        for work in ("score", "generate", "shortlist"):
            sides = {"ours": ours} | ({} if work == "shortlist" else {"theirs": theirs})
            calls: dict[str, list[Any]] = {name: [] for name in sides}
            for _ in range(ROUNDS + 1):
                for name, side in sides.items():
                    calls[name].append(side.submit(timed, work).result())
            for name, (first, *later) in calls.items():
                seconds = [each[0] for each in later]
                found[f"{work}, {name}"] = {
                    "seconds": statistics.median(seconds),
                    "rounds": seconds,
                    "first_call": first[0],
                    "result": first[1],
                    "peak_mb": later[-1][2],
                }
    losses, texts = (
        [found[f"{work}, {name}"]["result"] for name in ("ours", "theirs")]
        for work in ("score", "generate")
    )
    assert abs(losses[0] - losses[1]) < 1e-3 and texts[0] == texts[1], (losses, texts)
    return found


def windows_of(source: str) -> np.ndarray:
    """The test text's first tokens, as rows that the model can read, each with one more."""
    from experiments import public_models
    from softmax_lab.models.pretrained import Pretrained
    from softmax_lab.tasks.language_model.public_tokenizer import tokenizer_of

    public = Pretrained.at(source)
    ids, context = (
        tokenizer_of(public).encode(public_models.sotu("test")),
        public.description.context,
    )
    context = min(context, TOKENS)
    return ids[np.arange(0, TOKENS, context)[:, None] + np.arange(context + 1)]


def main() -> None:
    # These import JAX, which the process of transformers must not pay for.
    from experiments import public_models, recording
    from experiments.speed import racing

    sources = {"distilgpt2": public_models.DISTILGPT2, "SmolLM2-135M": public_models.SMOLLM2}
    if TOY:
        from tests import tiny_models

        tiny_models.write(recording.RUNS / "tiny_gpt2", "gpt2")
        sources = {"tiny": str(recording.RUNS / "tiny_gpt2")}
    results = {name: compare(source, windows_of(source)) for name, source in sources.items()}
    recording.save_results("pretrained_speed", {"device": racing.device()} | results)
    rows = []
    for name, found in results.items():
        for title, work, key, unit in (
            (f"Score {TOKENS:,} tokens, s", "score", "seconds", 1),
            ("Peak memory when scoring, MB", "score", "peak_mb", 1),
            ("Generate a token, ms", "generate", "seconds", 1e3 / LENGTH),
            ("The same with a shortlist, ms", "shortlist", "seconds", 1e3 / LENGTH),
        ):
            ours = unit * found[f"{work}, ours"][key]
            theirs = unit * found[f"{work.replace('shortlist', 'generate')}, theirs"][key]
            cells = (f"{x:,.0f}" if x >= 100 else f"{x:.1f}" for x in (ours, theirs))
            rows.append([name, title, *cells, f"{theirs / ours:.2f}"])
    recording.publish_table(
        "pretrained_speed", ["Model", "", "Ours", "transformers", "Ratio"], rows
    )


if __name__ == "__main__":
    main()
