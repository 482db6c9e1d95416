"""Everything that needs PyTorch. Imported by the first call on a tensor."""

import torch

if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
    raise ImportError(f"PyTorch is {torch.__version__}: fusedops needs 2.10 or later")

from . import shortcuts
from .base import hooks
from .ops.linear import front_end as linear
from .ops.merge import front_end as merge
from .ops.slices import front_end as slices
from .ops.tokens import front_end as tokens

hooks.bind(shortcuts.APPLIES)

__all__ = ["linear", "merge", "slices", "tokens"]
