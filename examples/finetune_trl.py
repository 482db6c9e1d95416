"""Teaches distilgpt2 to add with TRL's SFTTrainer, on TRL's head and on fusedops, and compares.

It needs trl, and downloads the model (350 MB) on its first run. The argument is the number of
steps.
"""

import sys
import tempfile

from datasets import Dataset
from timing import ON_GPU
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

import fusedops

STEPS = int(sys.argv[1]) if len(sys.argv) > 1 else 20
TOLERANCE = 1e-3
SUMS = [
    {"prompt": f"What is {a} plus {b}?", "completion": f" It is {a + b}."}
    for a in range(30)
    for b in range(30)
]


def train() -> list[dict[str, float]]:
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    with tempfile.TemporaryDirectory() as folder:
        config = SFTConfig(
            folder,
            max_steps=STEPS,
            per_device_train_batch_size=64 if ON_GPU else 2,
            logging_steps=max(STEPS // 10, 1),
            bf16=False,
            gradient_checkpointing=False,
            save_strategy="no",
        )
        trainer = SFTTrainer(model, config, train_dataset=Dataset.from_list(SUMS))
        trainer.train()
    return [each for each in trainer.state.log_history if "loss" in each]


def main() -> None:
    stock = train()
    fusedops.trl.enable()  # the one line
    fused = train()
    print(fusedops.trl.status())
    print("step  TRL's loss  fusedops' loss")
    for theirs, ours in zip(stock, fused, strict=True):
        print(f"{ours['step']:4}  {theirs['loss']:10.5f}  {ours['loss']:14.5f}")
    error = max(abs(b["loss"] / a["loss"] - 1) for a, b in zip(stock, fused, strict=True))
    print(f"relative difference {error:.1e}")
    if not error <= TOLERANCE:
        raise SystemExit(f"the losses differ by more than {TOLERANCE}")


if __name__ == "__main__":
    main()
