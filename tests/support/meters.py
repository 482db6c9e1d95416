"""What a call costs."""

import torch

from fusedops import _C


def peak_bytes(work):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


class counting_products(list):
    """Lists the shape of each product's left operand."""

    def __enter__(self):
        _C.watch_products(self.append)
        return self

    def __exit__(self, *_):
        _C.watch_products(None)
