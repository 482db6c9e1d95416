"""Trains a head whose vocabulary is split over the ranks, beside the same head unsplit.

    torchrun --standalone --nproc-per-node 2 examples/vocab_parallel.py

It takes a GPU for each rank if there are enough, and else the CPU.
"""

import os

import torch
import torch.distributed as dist
from torch.nn import functional

import fusedops

TOKENS, HIDDEN, CLASSES = 256, 64, 1001
STEPS, TOLERANCE = 5, 1e-5


def main() -> None:
    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
    dist.init_process_group("nccl" if on_gpu else "gloo", device_id=device if on_gpu else None)
    rank, size = dist.get_rank(), dist.get_world_size()
    start, end = (CLASSES * each // size for each in (rank, rank + 1))

    torch.manual_seed(0)  # every rank has the same tokens
    hidden, head = (
        torch.randn(TOKENS, HIDDEN).to(device),
        torch.randn(CLASSES, HIDDEN).to(device) / 8,
    )
    target = torch.randint(CLASSES, (TOKENS,)).to(device)
    whole = [hidden.clone().requires_grad_(), head.clone().requires_grad_()]
    own = [hidden.requires_grad_(), head[start:end].requires_grad_()]
    optimizer = torch.optim.SGD(own + whole, lr=20)

    for step in range(STEPS):
        loss = fusedops.distributed.linear_cross_entropy(
            *own, target, label_smoothing=0.1, vocab_start=start, num_classes=CLASSES
        )
        unsplit = functional.cross_entropy(functional.linear(*whole), target, label_smoothing=0.1)
        (loss + unsplit).backward()  # the hidden states' gradient is already whole on every rank
        optimizer.step()
        optimizer.zero_grad()
        error = abs(loss / unsplit - 1).item()
        if rank == 0:
            print(f"step {step}: loss {loss.item():.4f}, relative difference {error:.1e}")
        if not error <= TOLERANCE:
            raise SystemExit(f"the losses differ by more than {TOLERANCE}")
    dist.barrier()  # or gloo may still be releasing a tensor when Python exits
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
