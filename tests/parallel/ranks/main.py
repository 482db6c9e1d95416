"""One rank: python -m ranks.main BACKEND DEVICE STORE SIZE RANK MODULE..."""

import importlib
import sys
from datetime import timedelta

import torch
import torch.distributed as dist


def main(backend, device, store, size, rank, *modules):
    timeout = timedelta(seconds=90)
    dist.init_process_group(backend, f"file://{store}", timeout, int(size), int(rank))
    for module in modules:
        members = vars(importlib.import_module(f"ranks.{module}"))
        checks = [check for name, check in members.items() if name.startswith("ranks_")]
        for check in checks:
            torch.manual_seed(0)  # so every rank makes the same unsharded input
            check(device)
        print(f"{module}: {len(checks)} checks passed", flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
