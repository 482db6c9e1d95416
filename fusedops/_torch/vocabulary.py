"""The classes that a rank's logits hold, and the exchange of partial states between ranks."""

import torch
from torch import Tensor

from .. import _C
from .._token_options import EQUAL_SHARDS, Tokens, is_loss
from .collectives import gather_into, group_named

_UNKNOWN_CLASSES = 1 << 62
_HEADER_BYTES = 16  # a shard's first class and its width
_SUM_FIELD = 1  # FO_PARTIAL_SUM


def first_class(tokens: Tokens, width: int) -> int:
    if tokens.group is not None and tokens.vocab_start == EQUAL_SHARDS:
        return int(group_named(tokens.group).rank()) * width
    return tokens.vocab_start


class Vocabulary:
    """`weight` reaches to the end of this shard, even if the class weights that were given do not:
    a rank that failed alone would leave the others waiting. The exchange reports it on all."""

    def __init__(self, tokens: Tokens, width: int) -> None:
        self.first, self.classes, self._width = first_class(tokens, width), width, width
        self._weights = None if tokens.weight is None else len(tokens.weight)
        self._tokens, self.weight = tokens, tokens.weight
        if tokens.group is not None and self._weights is None:
            self.classes = _UNKNOWN_CLASSES
        elif tokens.group is not None:
            self.classes = max(self._weights or 0, self.first + width)
            if self.classes != self._weights:
                self.weight = tokens.weight.new_zeros(self.classes)

    def checks_on_host(self, like: Tensor) -> bool:
        return self._tokens.group is not None and (like.is_cpu or self._tokens.check_targets)

    def exchange(self, partial: Tensor, index: Tensor) -> Tensor:
        """Every rank's partial states, along a new first dim, from one collective."""
        group = self._tokens.group
        if group is None:
            return partial[None]
        header = _HEADER_BYTES // partial.itemsize
        message = partial.new_empty(header + partial.numel())
        bounds = message[:header].view(torch.int64)
        bounds[0].fill_(self.first)  # an assignment would copy from the host, and wait
        bounds[1].fill_(self._width)
        message[header:].view(partial.shape).copy_(partial)
        messages = message.new_empty(group_named(group).size(), len(message))
        gather_into(messages, message, group)
        shards = messages[:, :header].flatten().clone().view(torch.int64).view(-1, 2)
        partials = messages[:, header:].view(len(messages), *partial.shape)
        if self.checks_on_host(partial):
            self._check(shards.cpu(), index)
        else:
            partials[0, _SUM_FIELD].masked_fill_(~self._is_whole(shards), torch.nan)
        return partials

    def _is_whole(self, shards: Tensor) -> Tensor:
        """Whether the shards hold each class once."""
        starts, widths = shards.unbind(1)
        up_to_each = ((starts <= starts[:, None]) * widths).sum(1)
        whole = ((up_to_each == starts + widths) | (widths == 0)).all()
        return whole if self._weights is None else whole & (widths.sum() == self._weights)

    def _check(self, shards: Tensor, index: Tensor) -> None:
        classes = int(shards[:, 1].sum())
        if self._weights not in (None, classes):
            raise RuntimeError(
                f"weight has shape [{self._weights}]: expected [{classes}], for all the shards"
            )
        if not self._is_whole(shards):
            ranges = ", ".join(f"[{start}, {start + width})" for start, width in shards.tolist())
            raise ValueError(
                f"the ranks hold classes {ranges}: expected each class once; "
                "shards that are uneven or out of rank order need vocab_start"
            )
        ignored = self._tokens.ignore_index if is_loss(self._tokens.form) else None
        _C.check_indices(index.cpu(), classes, ignored)
