"""The classes that a rank's logits hold, and the exchange of partial states between ranks.

A rank that failed alone would leave the others waiting. So whatever is wrong with one rank's shard
travels with its states, and every rank reports it. Where the hosts don't look at the exchange, a
rank raises only what it knows by itself, once the call's collectives are behind it.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops import _C
from fusedops._spec.tokens import EQUAL_SHARDS, FORMS, Tokens, given_start, ignored_index
from fusedops._torch.base.private import process_group

from .collectives import gather_into

_UNKNOWN_CLASSES = 1 << 62
_NOT_GIVEN = -1
_SUM_FIELD = 1  # FO_PARTIAL_SUM


class _Header(NamedTuple):
    """What a rank sends before its first states, as int64s.

    One that is short of workspace sends what it has and minus what it needs as the first two.
    """

    start: Any
    width: Any
    classes: Any  # that the rank expects in all
    sums: Any = 0  # whether it goes on to sum the input's gradient


_HEADER_BYTES = 8 * len(_Header._fields)


class Vocabulary:
    """`first`, `classes` and `weight` are safe to compute with, even for a bad shard."""

    def __init__(self, tokens: Tokens, width: int) -> None:
        self.first, self.classes, self.weight, self._tokens = 0, width, tokens.weight, tokens
        if tokens.group is None:
            return
        if tokens.vocab_start == EQUAL_SHARDS:
            start = int(process_group(tokens.group).rank()) * width
        else:
            start = given_start(tokens.vocab_start)
        expected, self.classes = tokens.num_classes, _UNKNOWN_CLASSES
        if tokens.weight is not None:
            expected, self.classes = len(tokens.weight), max(len(tokens.weight), width)
            if width > expected:
                self.weight = tokens.weight.new_zeros(width)
        self.first = start if 0 <= start <= self.classes - width else 0
        self._header = _Header(start, width, _NOT_GIVEN if expected is None else expected)
        self._is_bad: Tensor | None = None
        self._is_introduced = False

    def report_workspace(self, limit: int, needed: int) -> None:
        self._header = self._header._replace(start=limit, width=-needed)

    def announce_input_gradient(self) -> None:
        self._header = self._header._replace(sums=1)

    def raise_own_fault(self) -> None:
        """Only after the call's last collective."""
        if self._tokens.group is not None:
            _check_own(
                self._header.start, self._header.width, process_group(self._tokens.group).rank()
            )

    def checks_on_host(self, like: Tensor) -> bool:
        return like.is_cpu or self._tokens.check_targets

    def exchange(self, partial: Tensor) -> Tensor:
        """Every rank's partial states, along a new first dim, from one collective.

        The first exchange checks the shards. Without the host, bad ones make every sum NaN.
        """
        group = self._tokens.group
        if group is None:
            return partial[None]
        header = 0 if self._is_introduced else _HEADER_BYTES // partial.itemsize
        message = partial.new_empty(header + partial.numel())
        if header:
            for word, value in zip(message[:header].view(torch.int64), self._header, strict=True):
                word.fill_(value)  # an assignment would copy from the host, and wait
        message[header:].view(partial.shape).copy_(partial)
        messages = message.new_empty(process_group(group).size(), len(message))
        gather_into(messages, message, group)
        if header:
            self._is_introduced = True
            shards = (
                messages[:, :header].flatten().clone().view(torch.int64).view(len(messages), -1)
            )
            if self.checks_on_host(partial):
                self._check(shards.cpu())
            else:
                self._is_bad = ~_are_whole(shards)
        partials = messages[:, header:].view(len(messages), *partial.shape)
        if self._is_bad is not None:
            partials[0, _SUM_FIELD].masked_fill_(self._is_bad, torch.nan)
        return partials

    def verdict(self, like: Tensor) -> Tensor:
        """1, or NaN for bad shards, from an exchange of no states. It is fp32, and has no dims."""
        return self.exchange(like.new_ones(_SUM_FIELD + 1, dtype=torch.float32))[0, _SUM_FIELD]

    def _check(self, shards: Tensor) -> None:
        starts, widths, expected, sums = shards.T.tolist()
        tokens, classes = self._tokens, sum(widths)
        for rank, (start, width) in enumerate(zip(starts, widths, strict=True)):
            _check_own(start, width, rank)
        for count in expected:
            if count in (_NOT_GIVEN, classes):
                continue
            if tokens.weight is not None and tokens.num_classes is None:
                raise RuntimeError(
                    f"weight has shape [{count}]: expected [{classes}], for all the shards"
                )
            raise ValueError(
                f"num_classes is {count}: expected {classes}, as the ranks hold {widths} classes"
            )
        if not _are_whole(shards):
            ranges = ", ".join(f"[{a}, {a + b})" for a, b in zip(starts, widths, strict=True))
            raise ValueError(
                f"the ranks hold classes {ranges}: expected each class once; "
                "shards that are uneven or out of rank order need vocab_start"
            )
        if min(sums) != max(sums):
            raise RuntimeError(
                f"input requires grad on rank {sums.index(1)} but not on rank {sums.index(0)}: "
                "expected the same on every rank"
            )
        name = FORMS[tokens.form].index_name
        _C.check_indices(tokens.indices.cpu(), classes, ignored_index(tokens), name)


def _check_own(start: int, width: int, rank: int) -> None:
    """What a rank's header shows by itself."""
    if width < 0:
        raise ValueError(
            f"max_workspace_bytes is {start}: expected at least {-width}, which one token needs, "
            f"on rank {rank}"
        )
    if start < 0:
        raise ValueError(f"vocab_start is {start}: expected a class, from 0, on rank {rank}")


def _are_whole(shards: Tensor) -> Tensor:
    """Whether the shards hold each class once, and as many as every rank expects."""
    starts, widths, expected, _ = shards.unbind(1)
    up_to_each = ((starts <= starts[:, None]) * widths).sum(1)
    is_placed = (up_to_each == starts + widths) | (widths == 0)
    adds_up = (expected == widths.sum()) | (expected == _NOT_GIVEN)
    return (is_placed & adds_up & ((starts | widths) >= 0)).all()
