"""For scripts/check-abi: no entry of the build in a folder gains or loses references.

It needs nothing but Python, so it makes DLPack's capsules itself.
"""

import ctypes
import functools
import gc
import math
import sys
from ctypes import c_int32, c_int64, c_uint8, c_uint16, c_void_p
from types import SimpleNamespace as Record

sys.path.insert(0, sys.argv[1])
from fusedops import _C

CALLS = 200
INT, UINT, FLOAT = 0, 1, 2  # DLPack's codes
memory = []


class ManagedTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", c_void_p),
        ("strides_offset_owner_and_deleter", c_void_p * 4),
    )


def zeros(*shape, code=FLOAT, bits=32):
    data, sizes = (c_int32 * math.prod(shape))(), (c_int64 * len(shape))(*shape)
    at = ctypes.addressof
    tensor = ManagedTensor(at(data), (1, 0), len(shape), code, bits, 1, at(sizes))
    name = ctypes.create_string_buffer(b"dltensor")
    memory.extend([data, sizes, tensor, name])
    ctypes.pythonapi.PyCapsule_New.restype = ctypes.py_object
    return ctypes.pythonapi.PyCapsule_New(ctypes.byref(tensor), name, None)


x, like_x, row, other_row = zeros(2, 3), zeros(2, 3), zeros(2), zeros(2)
target, halves = zeros(2, code=INT), zeros(2, bits=16)
host, scores, parts = (None, None), (x, None, 1.0, None, None, [1]), (-1, math.e, (x,), (row,))
sums = (like_x, None, zeros(1, 3))
tokens = Record(indices=target, scale=None, scale_number=1.0, form=_C.EACH_LOSS, ignore_index=-100)
tokens.softcap = tokens.smoothing = tokens.z_loss = 0.0
tokens.token_weight, tokens.mask, tokens.details, tokens.has_ignored = None, None, 0, False
loss = (tokens, Record(first=0, classes=3, weight=None))
state = zeros(_C.PARTIAL_FIELDS + 1, 2)
states = zeros(1, _C.PARTIAL_FIELDS + 1, 2)


def results(picked=None, stats=None):
    return Record(picked=picked, lse=None, entropy=None, stats=stats, divisor=None)


gradients = Record(input=None, weight=None, bias=None, scale=None, unit=None)
loop = Record(weight=zeros(3, 3), bias=None, rows=None, dtype="float32", limit=1 << 20, kept=None)
loop.is_backward = loop.tf32 = loop.unrounded = loop.takes_any_weight = False
loop.multiply, loop.gradients, loop.ranks = lambda *_: None, gradients, None
linear = (*host, x, *loss, results(row), loop)
needs = _C.linear_workspace(*linear)
soft = Record(form=_C.EACH_LOSS, has_teacher=False, target=x, weight=None, class_mask=None)
soft.class_count = soft.scale = soft.token_weight = soft.token_mask = None
soft.beta = soft.softcap = soft.teacher_softcap = soft.smoothing = soft.z_loss = 0.0
soft.temperature = soft.scale_number = soft.teacher_scale = 1.0
soft_stats = zeros(_C.STATS_OF_PROBABILITIES, 2)
flags = Record(**vars(tokens) | {"indices": zeros(2, code=INT), "ignore_index": 0})
linear_soft = (*host, x, flags, loss[1], results(row), loop, soft, None, None)
soft_needs = _C.linear_soft_workspace(*linear_soft)

# No type is a tensor's, nothing intercepts, and forward mode is off: see csrc/python/shortcuts.
hooks = {"tensor_type": bytes, "parameter_type": bytes, "interceptors": ()}
hooks |= {"forward_ad_globals": {"level": -1}, "forward_level_name": "level"}
UNUSED_HOOKS = """is_grad_enabled is_cuda_autocasting is_cpu_autocasting autocast_dtype has_storage
has_saved_tensor_hooks is_neg current_device allows_tf32 empty_cpu empty_cuda empty_like multiply
dtypes save materialize apply_tokens apply_soft_loss apply_linear_tokens apply_merge_attention"""
hooks |= dict.fromkeys(UNUSED_HOOKS.split(), len)
_C.bind_torch = functools.partial(_C.bind_torch, **hooks)

# Capsules stand in for NumPy's arrays, so that shortcuts run. Each size has one new array.
new = {(2, 3): like_x, (2,): other_row, (): zeros()}
as_numpy = (type(x), lambda each: each, lambda shape, _: new[shape], (*range(8),))
of_slices = (x, None, x, None, 1, False, None)
of_loss = (target, "none", None, 2, None, None, 0.0, 0.0, None, None, None)
of_logprobs, head = (target, False, None, None, -1.0), (x, zeros(3, 3), None, 1 << 20, False)
# What nodes keep.
for_slices = ((2, None, None, 2, 1.0, None, False), (x, None, None, None, None))
for_softmax = (for_slices[0], (None, None, None, None, x))
for_soft_loss = (_C.EACH_LOSS, False, 1, 0, 0, 0, 0, 1), (x, x, None, None, soft_stats, None)
numbers, arrays = (1.0, 0.0, _C.EACH_LOSS, -100, 0.0, 0.0, False), (target, *[None] * 6)

CASES = [  # an entry, its arguments and its result
    ("logsumexp", (*host, *scores, None, row), None),
    ("logsumexp_backward", (*host, *scores, None, row, None, 1.0, like_x), None),
    ("weighted_logsumexp", (*host, x, x, [1], None, other_row, row), None),
    ("softmax", (*host, *scores, like_x), None),
    ("softmax_backward", (*host, x, None, [1], x, None, 1.0, like_x), None),
    ("log_softmax", (*host, *scores, like_x), None),
    ("log_softmax_backward", (*host, x, None, [1], x, None, 1.0, like_x), None),
    ("logsumexp_backward_sums", (*host, *scores, zeros(2, 2), row, *sums), None),
    ("softmax_backward_sums", (*host, x, False, None, None, 1.0, None, [1], row, x, *sums), None),
    ("merge_attention", (*host, *parts, like_x, other_row), None),
    ("merge_attention_backward", (*host, *parts, x, row, (like_x,), (other_row,)), None),
    ("tokens_forward", (*host, x, 1, *loss, results(row)), None),
    ("tokens_partial", (*host, x, 1, *loss, results(stats=state)), None),
    ("tokens_finish", (*host, states, 0, *loss, results(row)), None),
    ("tokens_backward", (*host, x, 1, *loss, results(row, zeros(2, 2)), like_x, None), None),
    ("linear_workspace", linear, needs),
    ("linear", (*linear, zeros(needs[0], code=UINT, bits=8)), None),
    ("soft_loss", (*host, x, 1, soft, row, soft_stats, None), None),
    ("soft_loss_backward", (*host, x, 1, soft, row, soft_stats, None, like_x, None, None), None),
    ("linear_soft_workspace", linear_soft, soft_needs),
    ("linear_soft", (*linear_soft, zeros(soft_needs[0], code=UINT, bits=8)), None),
    ("has_fused_head", (*host, x, "bfloat16", 1 << 30, 2), False),
    ("linear_rescale", (*host, x, zeros(), like_x), None),
    ("plan_chunks", (2, 3, 3, 4, 1 << 20), _C.plan_chunks(2, 3, 3, 4, 1 << 20)),
    ("watch_products", (None,), None),
    ("check_indices", (target, 3, None, "index"), None),
    ("bind_torch", (), None),
    ("is_direct", (), True),
    ("is_direct", (x,), False),
    ("bind_numpy", as_numpy, None),
    ("try_logsumexp", of_slices, other_row),
    ("try_logsumexp_backward", (*for_slices, None), None),
    ("try_weighted_logsumexp", (x, x, 1, False, False), (other_row, None)),
    ("try_weighted_logsumexp", (x, None, 1, False, True), None),
    ("try_softmax", of_slices, like_x),
    ("try_softmax_backward", (*for_softmax, x), (like_x,)),
    ("try_log_softmax", (x, None, None, x, 1, False, None), None),
    ("try_log_softmax_backward", (*for_softmax, x), (like_x,)),
    ("try_merge_attention", (x, [x], 0, 2.0), None),
    ("try_merge_attention", ([x] * 20, [row] * 20, 0, 2.0), (like_x, other_row)),
    ("try_merge_attention_backward", ((-1, 2.0, True, True), (x, row), x, None), None),
    ("try_cross_entropy", (x, *of_loss), other_row),
    ("try_cross_entropy", (x, x, *of_loss[1:]), other_row),
    ("try_divergence", (x, x, 0.5, 2, None, "none", None), other_row),
    ("try_soft_loss_backward", (*for_soft_loss, row), (like_x,)),
    ("try_token_logprobs", (x, *of_logprobs), None),
    ("try_tokens_backward", (numbers, (*arrays, x), row), (like_x,)),
    ("try_tokens_backward", (numbers, (*arrays, x), None), None),
    ("try_linear_cross_entropy", (*head, *of_loss), None),
    ("try_linear_token_logprobs", (*head, *of_logprobs), None),
    ("try_linear_tokens_backward", ((numbers, 2, 1, False, 1), (*arrays, *head[:4]), row), None),
    ("label_as_bfloat16", (halves,), None),
    ("label_as_uint16", (halves,), None),
    ("override", (), None),
    ("describe", (x,), ((2, 3), "float32", (ctypes.addressof(memory[0]), 24), False)),
    ("instruction_sets", (), _C.instruction_sets()),
    ("last_plan", (), _C.last_plan()),
]
NEED_PYTORCH = {"fill_node"}  # tests/shortcuts counts its references
WATCHED = {"None": None, "True": True, "False": False, "an array": x, "a field": target}
WATCHED["a result"] = like_x


def gains(entry, arguments):
    before = [sys.getrefcount(each) for each in WATCHED.values()]
    for _ in range(CALLS):
        entry(*arguments)
    after = [sys.getrefcount(each) for each in WATCHED.values()]
    return {name: b - a for name, a, b in zip(WATCHED, before, after, strict=True) if a != b}


def main():
    entries = {name for name, value in vars(_C).items() if type(value) is type(len)}
    untested = entries - {name for name, _, _ in CASES} - NEED_PYTORCH
    assert not untested, f"add a case for {untested}"
    gc.disable()
    memory.append([None, True, False] * CALLS * len(CASES) * 2)  # so that a loss is not fatal
    failures = []
    for name, arguments, result in CASES:
        assert getattr(_C, name)(*arguments) == result, name
        if changed := gains(getattr(_C, name), arguments):
            failures.append(f"{CALLS} calls of {name} changed reference counts by {changed}")
    print(*failures or [f"{sys.argv[1]} runs on Python {sys.version.split()[0]}"], sep="\n")
    sys.stdout.flush()
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
