"""Everything that needs PyTorch. Imported by the first call on a tensor."""

import torch

if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
    raise ImportError(f"PyTorch is {torch.__version__}: fusedops needs 2.10 or later")


from . import shortcuts, special  # noqa: F401  (which registers its operators)
from .base import hooks
from .calls import (
    divergence,
    from_head,
    from_logits,
    linear_divergence,
    merge_attention,
    over_slices,
)

hooks.bind(**shortcuts.HOOKS)

__all__ = [
    "divergence",
    "from_head",
    "from_logits",
    "linear_divergence",
    "merge_attention",
    "over_slices",
]
