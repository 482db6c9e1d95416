"""Causal attention over three ranges of keys, merged, against attention over all of them.

Early queries see no key of the later ranges, so those parts are empty for them. On a GPU the parts
come from flex attention, which passes the LSE's gradient on, as training through a merge needs.
"""

import math
from collections.abc import Callable

import torch
from timing import DEVICE, ON_GPU, compare
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import fusedops

HEADS, TOKENS, HEAD_SIZE, RANGES = (16, 6144, 64, 3) if ON_GPU else (2, 96, 16, 3)
DTYPE, TOLERANCE = (torch.bfloat16, 1e-2) if ON_GPU else (torch.float32, 1e-5)
Attention = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
compiled_flex = torch.compile(flex_attention, dynamic=False)


def causal_attention(first_key: int) -> Attention:
    """Over the range of keys from `first_key`. It returns the output and the LSE."""
    offset, keys = torch.tensor(first_key, device=DEVICE), TOKENS // RANGES

    def visible(batch: object, head: object, query: Tensor, key: Tensor) -> Tensor:
        return query >= key + offset

    def written_out(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        mask = visible(0, 0, torch.arange(TOKENS)[:, None], torch.arange(keys))
        scores, options = q @ k.mT, {"scale": 1 / math.sqrt(HEAD_SIZE), "mask": mask}
        return fusedops.softmax(scores, -1, **options) @ v, fusedops.logsumexp(
            scores, -1, **options
        )

    if not ON_GPU:  # flex attention has no backward pass there
        return written_out
    blocks = create_block_mask(visible, None, None, TOKENS, keys, device=DEVICE)

    def flex(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        output, extras = compiled_flex(q, k, v, block_mask=blocks, return_aux=AuxRequest(lse=True))
        return output, extras.lse

    return flex


def main() -> None:
    torch.manual_seed(0)
    *inputs, upstream = torch.randn(4, 1, HEADS, TOKENS, HEAD_SIZE, device=DEVICE, dtype=DTYPE)
    q, k, v = (each.requires_grad_() for each in inputs)
    attentions = [causal_attention(first) for first in range(0, TOKENS, TOKENS // RANGES)]

    def split() -> Tensor:
        ranges = zip(attentions, k.chunk(RANGES, 2), v.chunk(RANGES, 2), strict=True)
        outputs, lses = zip(
            *[attend(q, keys, values) for attend, keys, values in ranges], strict=True
        )
        return fusedops.merge_attention(outputs, lses)[0]

    def with_gradients(output: Tensor) -> list[Tensor]:
        return [output.detach(), *torch.autograd.grad(output, (q, k, v), upstream)]

    compare(
        f"Output and gradients of {TOKENS} tokens: in {RANGES} ranges merged, and whole",
        lambda: with_gradients(split()),
        lambda: with_gradients(scaled_dot_product_attention(q, k, v, is_causal=True)),
        TOLERANCE,
    )


if __name__ == "__main__":
    main()
