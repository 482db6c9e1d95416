"""Everything that needs PyTorch. Imported by the first call on a tensor."""

import torch

if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
    raise ImportError(f"PyTorch is {torch.__version__}: fusedops needs 2.10 or later")


from . import shortcuts, special  # noqa: F401  (which registers its operators)
from .base import hooks
from .calls import from_head, from_logits, merge_attention, over_slices

hooks.bind(**shortcuts.HOOKS)

__all__ = ["from_head", "from_logits", "merge_attention", "over_slices"]
