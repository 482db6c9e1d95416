"""What a call costs."""

import torch

from fusedops._torch.ops.linear.products import Products


def peak_bytes(work):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


class counting_products(list):
    def __enter__(self):
        self._real = real = Products.__call__

        def counted(products, left, *args, **keywords):
            self.append(left.shape)
            real(products, left, *args, **keywords)

        Products.__call__ = counted
        return self

    def __exit__(self, *_):
        Products.__call__ = self._real
