"""Tunes SmolLM2-135M-Instruct on generated chats and exports it, beside transformers.

    python -m experiments.speed.fine_tuning

Both take float32 steps of Adam on about 8 conversations: ours packed, and transformers' padded to
the batch's longest. The exported model must then give the answers the same perplexity in
transformers, and the same greedy texts for a batch of 16 prompts.
"""

import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import softmax_lab
from experiments import recording
from softmax_lab.training.run_folder import read_rows

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, CONVERSATIONS, PROMPTS, LENGTH = 5, 8, 16, 32


def conversation(rng: random.Random) -> list[dict[str, str]]:
    """One to three requests to sort from 3 to 12 numbers."""
    messages = []
    for _ in range(rng.choice([1, 1, 2, 3])):
        numbers = rng.sample(range(100), rng.randint(3, 12))
        given, ordered = (", ".join(map(str, own)) for own in (numbers, sorted(numbers)))
        messages.append({"role": "user", "content": f"Sort these numbers: {given}."})
        messages.append({"role": "assistant", "content": f"In rising order they are {ordered}."})
    return messages


def padded(tokenizer: Any, conversations: list[Any]) -> dict[str, Any]:
    """transformers' batch, whose labels are the answers' tokens."""

    def ids_of(messages: Any, prompt: bool = False) -> list[int]:
        return list(tokenizer.apply_chat_template(messages, add_generation_prompt=prompt).input_ids)

    rows = list(map(ids_of, conversations))
    ids = torch.zeros(len(rows), max(map(len, rows)), dtype=torch.long)
    labels = torch.full_like(ids, -100)
    for row, messages in enumerate(conversations):
        ids[row, : len(rows[row])] = torch.tensor(rows[row])
        for turn in range(1, len(messages), 2):
            own = row, slice(len(ids_of(messages[:turn], True)), len(ids_of(messages[: turn + 1])))
            labels[own] = ids[own]
    mask = torch.arange(ids.shape[1]) < torch.tensor(list(map(len, rows)))[:, None]
    return {"input_ids": ids, "labels": labels, "attention_mask": mask}


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def their_training_speed(tokenizer: Any, rows: list[Any]) -> float:
    """Answer tokens a second, after the first step."""
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32").train()
    optimizer, tokens, seconds = torch.optim.Adam(model.parameters(), 1e-4, fused=True), 0, 0.0
    for step in range(STEPS):
        batch = padded(tokenizer, rows[step * CONVERSATIONS :][:CONVERSATIONS])
        start = time.perf_counter()
        model(**batch, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step:
            tokens += int((batch["labels"] >= 0).sum())
            seconds += time.perf_counter() - start
    return tokens / seconds


def main() -> None:
    rng = random.Random(0)
    sizes = {"train": 400, "valid": 2, "test": PROMPTS}
    data = {split: [conversation(rng) for _ in range(count)] for split, count in sizes.items()}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for split, rows in data.items():
            text = "".join(json.dumps({"messages": row}) + "\n" for row in rows)
            (folder / f"{split}.jsonl").write_text(text)
        keys: dict[str, Any] = {
            "pretrained": MODEL,
            "data.source": f"{folder}/*.jsonl",
            "optimizer": "adam",
        }
        keys |= {"steps": STEPS, "batch_size": 3, "context": 384, "log_every": 1, "clip_norm": 0}
        summary = softmax_lab.train(softmax_lab.load_config("lm_finetune", keys), folder / "run")
        logged = read_rows(folder / "run" / "metrics.jsonl")[1:STEPS]
        speed = statistics.harmonic_mean(row["train/tokens_per_second"] for row in logged)
        ours = softmax_lab.load_model(folder / "run")
        ours.save_pretrained(folder / "export")
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder / "export")
        theirs: Any = transformers.AutoModelForCausalLM.from_pretrained(folder / "export")

        questions = [messages[:1] for messages in data["test"]]
        tokenizer.padding_side = "left"
        prompts = tokenizer.apply_chat_template(
            questions, add_generation_prompt=True, padding=True, return_tensors="pt"
        )

        def generate() -> Any:
            ids = theirs.generate(
                **prompts, max_new_tokens=LENGTH, do_sample=False, eos_token_id=None
            )
            return tokenizer.batch_decode(ids[:, -LENGTH:])

        with torch.inference_mode():
            perplexity = float(theirs(**padded(tokenizer, data["test"])).loss.exp())
            works = [lambda: ours.chat(questions, LENGTH, 0, stop=False), generate]
            rounds = [[timed(work) for work in works] for _ in range(3)]
    times = [min(own[side][0] for own in rounds[1:]) for side in (0, 1)]
    found, their_speed = (
        summary["metrics"]["test/perplexity"],
        their_training_speed(tokenizer, data["train"]),
    )
    table = [
        [
            "Training, answer tokens per second",
            f"{speed:.1f}",
            f"{their_speed:.1f}",
            f"{speed / their_speed:.2f}",
        ],
        [
            f"Generating {LENGTH} tokens for {PROMPTS} prompts, s",
            *(f"{t:.1f}" for t in times),
            f"{times[1] / times[0]:.2f}",
        ],
        ["The answers' perplexity, after the export", f"{found:.5f}", f"{perplexity:.5f}", ""],
    ]
    recording.publish_table("fine_tuning", ["", "Ours", "transformers", "Speed-up"], table)
    assert abs(found / perplexity - 1) < 1e-3 and rounds[0][0][1] == rounds[0][1][1]


if __name__ == "__main__":
    main()
