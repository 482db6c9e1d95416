"""Fine-tunes a causal language model, patched and unpatched, and compares the two loss curves.

It needs transformers. By default it downloads distilgpt2 (350 MB) on its first run, and trains on
the text of Python's help().
"""

import argparse
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from timing import DEVICE, ON_GPU
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import fusedops

BATCH, LENGTH = (32, 128) if ON_GPU else (2, 32)
PROMPT = LENGTH // 4  # tokens that are read, but not trained on
MOST_LINES = 20
TOLERANCE, BF16_TOLERANCE = 1e-3, 1e-2


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", type=int, nargs="?", default=20)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to train on")
    parser.add_argument("--bf16", action="store_true", help="under autocast, beside a run in fp32")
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


def train(name: str, batches: Tensor, patched: bool, bf16: bool) -> Tensor:
    torch.manual_seed(0)  # the same dropout
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE).train()
    if patched:
        fusedops.transformers.patch(model)  # the one line
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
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
    batches, bf16 = draw_batches(arguments), arguments.bf16
    runs = {"unpatched": (False, bf16), "patched": (True, bf16)}
    runs |= {"in fp32": (False, False)} if bf16 else {}
    steps = torch.arange(len(batches)).chunk(MOST_LINES)  # a line is the mean of a few
    losses = {name: train(arguments.model, batches, *how) for name, how in runs.items()}
    curves = {name: torch.stack([each[at].mean() for at in steps]) for name, each in losses.items()}
    print("step", *[f"{name:>10}" for name in curves])
    for line, at in enumerate(steps):
        print(f"{at[-1] + 1:4}", *[f"{curve[line]:10.5f}" for curve in curves.values()])

    exact = curves["in fp32" if bf16 else "unpatched"]
    errors = {name: (curve / exact - 1).abs().max().item() for name, curve in curves.items()}
    card = torch.cuda.get_device_name() if ON_GPU else "the CPU"
    print(f"on {card}: relative difference {errors['patched']:.1e} from unpatched in fp32")
    most = TOLERANCE
    if bf16:
        print(f"  unpatched in bf16: {errors['unpatched']:.1e}")
        most = max(BF16_TOLERANCE, 2 * errors["unpatched"])
    if not errors["patched"] <= most:
        raise SystemExit(f"the losses differ by more than {most:.1e}")


if __name__ == "__main__":
    main()
