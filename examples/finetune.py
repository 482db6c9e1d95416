"""Fine-tunes distilgpt2 on the Zen of Python, patched and unpatched, and compares the two losses.

It needs transformers, and downloads the model (350 MB) on its first run. The argument is the
number of steps.
"""

import codecs
import contextlib
import io
import sys
import time

import torch
from timing import DEVICE, ON_GPU
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import fusedops

MODEL = "distilbert/distilgpt2"
STEPS = int(sys.argv[1]) if len(sys.argv) > 1 else 20
BATCH, LENGTH = (64, 128) if ON_GPU else (2, 32)
TOLERANCE = 1e-3


def zen_of_python() -> str:
    with contextlib.redirect_stdout(io.StringIO()):
        import this
    return codecs.decode(this.s, "rot13")


def train(batches: Tensor, patched: bool) -> list[float]:
    torch.manual_seed(0)  # the same dropout
    model = AutoModelForCausalLM.from_pretrained(MODEL).to(DEVICE).train()
    if patched:
        fusedops.transformers.patch(model)  # the one line
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    losses, start = [], time.perf_counter()
    for ids in batches:
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    print(f"{'patched' if patched else 'unpatched'}: {time.perf_counter() - start:.1f} s")
    return losses


def main() -> None:
    text = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(zen_of_python()).input_ids)
    starts = torch.randint(len(text) - LENGTH, (STEPS, BATCH, 1), generator=torch.manual_seed(0))
    batches = text[starts + torch.arange(LENGTH)].to(DEVICE)
    curves = list(zip(train(batches, patched=False), train(batches, patched=True), strict=True))
    print("step  unpatched  patched")
    for step, (theirs, ours) in enumerate(curves):
        print(f"{step:4}  {theirs:9.5f}  {ours:7.5f}")
    error = max(abs(ours / theirs - 1) for theirs, ours in curves)
    card = torch.cuda.get_device_name() if ON_GPU else "the CPU"
    print(f"on {card}: relative difference {error:.1e}")
    if not error <= TOLERANCE:
        raise SystemExit(f"the losses differ by more than {TOLERANCE}")


if __name__ == "__main__":
    main()
