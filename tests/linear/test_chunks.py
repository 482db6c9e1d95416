"""The plan that cuts a linear form's tokens into chunks, by itself."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fusedops._C import plan_chunks
from fusedops._spec.linear import DEFAULT_WORKSPACE_BYTES


@pytest.mark.parametrize(
    ("shape", "ends"),
    [
        ((16384, 128256, 4096), [4096, 8192, 12288, 16384]),
        ((8192, 256000, 2304), [2048, 4096, 6144, 8192]),
        ((16384, 151936, 896), [3328, 6656, 9984, 13312, 16384]),
        ((32768, 50257, 768), [11008, 22016, 32768]),
        ((64, 1000, 128), [64]),
        ((0, 1000, 128), []),
    ],
    ids=str,
)
def test_the_default_workspace_cuts_whole_tiles_evenly(shape, ends):
    plan = plan_chunks(*shape, 2, DEFAULT_WORKSPACE_BYTES)
    assert plan["ends"] == ends
    assert plan["product_bytes"] == 32 << 20


def test_what_a_token_needs():
    def needed(**options):
        return plan_chunks(9, 65, 10, 2, 0, **options)["bytes_a_token"]

    assert needed() == 256 + 128
    assert needed(keeps_logits=True) == 2 * 256 + 128
    assert needed(stages_input_gradient=True) == 256 + 128 + 40


@given(
    tokens=st.integers(0, 5000),
    classes=st.integers(0, 3000),
    hidden=st.integers(0, 300),
    itemsize=st.sampled_from([2, 4, 8]),
    limit=st.integers(-1, 1 << 16) | st.integers(1 << 16, 1 << 26) | st.just(1 << 62),
    block=st.sampled_from([0, 1, 8, 1024]),
)
def test_chunks_hold_each_token_once_within_the_limit(
    tokens, classes, hidden, itemsize, limit, block
):
    plan = plan_chunks(tokens, classes, hidden, itemsize, limit, block_tokens=block)
    sizes = [end - start for start, end in itertools.pairwise([0, *plan["ends"]])]
    assert sum(sizes) == tokens and all(size > 0 for size in sizes)
    assert plan["size"] == max(sizes, default=0)
    each, limit = plan["bytes_a_token"], max(limit, plan["bytes_a_token"])
    assert each >= (classes + hidden) * itemsize
    assert plan["size"] * each + plan["product_bytes"] <= limit
    fitting = max((limit - plan["product_bytes"]) // max(each, 1), 1)
    assert plan["holds_blocks"] == (block > 0 and fitting >= min(block, tokens))
    if plan["holds_blocks"]:
        assert all(end % block == 0 for end in plan["ends"][:-1])
        assert all(size + block > fitting for size in sizes[:-1])
    else:  # rounding down to tiles gives up at most a fifth of the room
        assert (len(sizes) - 1) * fitting * 0.8 < max(tokens, 1)


def test_sizes_that_are_none_are_refused():
    for sizes in [(-1, 4, 4, 2), (4, 4, 4, 0)]:
        with pytest.raises(ValueError, match="itemsize"):
            plan_chunks(*sizes, 1000)
