"""GPT-2's perplexity on WikiText-2's test text at two strides, ours beside transformers'.

    python -m experiments.checks.strided_perplexity TEST_TEXT [--characters=N]

transformers is run twice: on our windows, which must give our perplexity, and by the recipe of its
own guide, "Perplexity of fixed-length models", which does not predict a window's first token.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from experiments import recording
from softmax_lab.tasks.language_model import LanguageModel, pretrained

MODEL, CONTEXT, STRIDES = "openai-community/gpt2", 1024, (1024, 512)


def their_perplexity(model: Any, ids: list[int], stride: int, width: int) -> float:
    """Over windows of `width` ids. A window's new ids are scored, but never its first."""
    nats, scored = [], 0
    for start in range(0, len(ids), stride):
        window = torch.tensor(ids[start : start + width])
        new = min(start + len(window) - scored, len(window) - 1)
        logits = model(window[None, :-1], use_cache=False, logits_to_keep=new).logits[0]
        nats += torch.nn.functional.cross_entropy(logits, window[-new:], reduction="none").tolist()
        if (scored := start + len(window)) == len(ids):
            break
    return float(np.exp(np.mean(nats)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--characters", type=int, help="score only so many, from the start")
    args = parser.parse_args()
    text = args.file.read_text("utf-8")[: args.characters]
    ours = LanguageModel.from_run(pretrained.as_run(MODEL))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    ids, rows, agree = transformers.AutoTokenizer.from_pretrained(MODEL)(text).input_ids, [], True
    with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
        Path(folder, "a.txt").write_text(text, "utf-8")
        for stride in STRIDES:
            found = ours.evaluate_text(Path(folder, "a.txt"), stride=stride)["text/perplexity"]
            same = their_perplexity(theirs, [ours.tokenizer.end, *ids], stride, CONTEXT + 1)
            guide = their_perplexity(theirs, ids, stride, CONTEXT)
            rows.append([stride, f"{len(ids):,}", *(f"{x:.3f}" for x in (found, same, guide))])
            agree &= abs(found / same - 1) < 1e-4
    header = ["Stride", "Tokens", "Ours", "transformers, the same windows", "Its guide's windows"]
    recording.publish_table("strided_perplexity", header, rows)
    return int(not agree)


if __name__ == "__main__":
    sys.exit(main())
