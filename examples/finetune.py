"""Fine-tunes a causal language model, patched and unpatched, and compares the two loss curves.

It needs transformers. By default it downloads distilgpt2 (350 MB) on its first run, and trains on
the text of Python's help().
"""

import argparse
import math
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import torch
from timing import DEVICE, ON_GPU
from torch import Tensor
from torch.nn import Module
from transformers import AutoModelForCausalLM, AutoTokenizer

import fusedops

BATCH, LENGTH = (32, 128) if ON_GPU else (2, 32)
PROMPT = LENGTH // 4  # tokens that are read, but not trained on
MOST_LINES = 20
TOLERANCE = 1e-3


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", type=int, nargs="?", default=20)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to train on")
    parser.add_argument("--bf16", action="store_true", help="train under autocast")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error(f"steps is {arguments.steps}: expected at least 1")
    if arguments.text and not arguments.text.is_file():
        parser.error(f"--text is {arguments.text}: expected a file")
    return arguments


def draw_batches(arguments: argparse.Namespace) -> Tensor:
    text = arguments.text.read_text("utf-8") if arguments.text else "\n".join(topics.values())
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    ids = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(ids) <= LENGTH:
        raise SystemExit(f"--text has {len(ids)} tokens: expected more than {LENGTH}")
    shape = arguments.steps, BATCH, 1
    starts = torch.randint(len(ids) - LENGTH, shape, generator=torch.manual_seed(0))
    return ids[starts + torch.arange(LENGTH)].to(DEVICE)


def nudge(model: Module) -> None:
    for each in model.parameters():
        each.detach().nextafter_(each.detach().new_full((), math.inf))


def train(name: str, batches: Tensor, bf16: bool, change: Callable[[Module], object]) -> Tensor:
    torch.manual_seed(0)  # the same dropout
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE).train()
    change(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    losses, start = [], time.perf_counter()
    for ids in batches:
        labels = ids.clone()
        labels[:, :PROMPT] = -100
        with torch.autocast(DEVICE, torch.bfloat16, enabled=bf16):
            loss = model(input_ids=ids, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    print(f"{time.perf_counter() - start:.1f} s, {fusedops.transformers.status(model)}")
    return torch.tensor(losses)


def main() -> None:
    arguments = parse_arguments()
    batches = draw_batches(arguments)
    steps = torch.arange(len(batches)).chunk(MOST_LINES)  # a line is the mean of a few

    def curve(change: Callable[[Module], object]) -> Tensor:
        losses = train(arguments.model, batches, arguments.bf16, change)
        return torch.stack([losses[at].mean() for at in steps])

    theirs, ours = curve(lambda _: None), curve(fusedops.transformers.patch)  # the one line
    print("step  unpatched  patched")
    for at, unpatched, patched in zip(steps, theirs, ours, strict=True):
        print(f"{at[-1] + 1:4}  {unpatched:9.5f}  {patched:7.5f}")
    error = (ours / theirs - 1).abs().max().item()
    card = torch.cuda.get_device_name() if ON_GPU else "the CPU"
    print(f"on {card}: relative difference {error:.1e}")
    if not error <= TOLERANCE:
        # Some models amplify any rounding. Then the measure is how far one differs from itself.
        noise = (curve(nudge) / theirs - 1).abs().max().item()
        print(f"unpatched, with each weight moved by one ulp: relative difference {noise:.1e}")
        if not error <= 3 * noise:
            raise SystemExit("the losses differ by more than rounding explains")


if __name__ == "__main__":
    main()
