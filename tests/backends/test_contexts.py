"""Beside other users of the card and its driver: kernels that wait, green contexts, old drivers."""

import os
import subprocess
import sys

import pytest
import torch

from fusedops import _C


def run(program, **environment):
    return subprocess.check_output(
        [sys.executable, "-c", program], text=True, env={**os.environ, **environment}, timeout=200
    )


# A few blocks, each with a multiprocessor's shared memory, spin until a later launch sets a flag,
# as a posted NCCL receive does. They give up after a while, so that a failure hangs nothing.
BESIDE_A_WAITING_KERNEL = r"""
import cupy, torch, fusedops
wait = cupy.RawKernel('''extern "C" __global__ void wait(volatile int* flags) {
    for (long long start = clock64(); !flags[0];)
        if (clock64() - start > 40'000'000'000LL) { flags[1] = 1; return; }
}''', "wait")
shared = cupy.cuda.Device().attributes["MaxSharedMemoryPerBlockOptin"]
wait.max_dynamic_shared_size_bytes = shared
x = torch.randn(8, 1 << 21, device="cuda", requires_grad=True)
head, target = torch.randn(1 << 21, 8, device="cuda"), torch.arange(8, device="cuda")

def work():
    results = [f(x.view(shape), dim) for shape, dim in [((8, -1), 1), ((-1,), 0), ((-1, 64), 0)]
               for f in (fusedops.softmax, fusedops.log_softmax, fusedops.logsumexp)]
    results += [fusedops.cross_entropy(x, target)]
    results += [fusedops.linear_cross_entropy(x[:, :8], head, target)]
    return [*results, *[torch.autograd.grad(each, x, each)[0] for each in results]]

flags = torch.zeros(2, dtype=torch.int32, device="cuda")
expected = work()  # and every kernel is loaded, which CUDA does with a wait
work(), flags[:1].fill_(0)
torch.cuda.synchronize()
with cupy.cuda.Stream(non_blocking=True):
    wait((16,), (256,), (flags.data_ptr(),), shared_mem=shared)
results = work()
flags[:1].fill_(1)
torch.cuda.synchronize()
print(flags[1].item(), all(map(torch.equal, results, expected)))
"""


@pytest.mark.gpu
def test_no_launch_needs_the_whole_card():
    pytest.importorskip("cupy")
    assert run(BESIDE_A_WAITING_KERNEL).split() == ["0", "True"]


IN_A_GREEN_CONTEXT = """
import ctypes, sys, torch, fusedops
from torch.cuda.green_contexts import GreenContext
from torch.nn import functional

def current():
    context = ctypes.c_void_p()
    assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context)) == 0
    return context.value

x, w = torch.randn(64, 32, device="cuda"), torch.randn(300_000, 32, device="cuda")
target, logits = torch.arange(64, device="cuda"), x @ w.T
expected = [functional.cross_entropy(logits.double(), target), logits.double().log_softmax(1)]

def check():
    before = current()
    results = fusedops.linear_cross_entropy(x, w, target), fusedops.log_softmax(logits, 1)
    assert current() == before
    torch.testing.assert_close([each.double() for each in results], expected, rtol=1e-5, atol=1e-6)

primary, green = current(), GreenContext.create(num_sms=16, device_id=0)
torch.cuda.synchronize()
for is_green in ORDER:
    if is_green:
        green.set_context()
    assert (current() != primary) == is_green
    check()
    if is_green:
        green.pop_context()
print("kept")
"""


@pytest.mark.gpu
@pytest.mark.parametrize("order", [(True, False, True), (False, True)])
def test_a_green_context_is_kept(order):
    pytest.importorskip("torch.cuda.green_contexts")
    assert run(IN_A_GREEN_CONTEXT.replace("ORDER", str(order))).split() == ["kept"]


# NumPy's memory in a capsule that says it is on a GPU. The call fails before any of it is read.
ON_A_GPU = """
import ctypes, numpy, fusedops

class OnGpu:
    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream, max_version):
        capsule = numpy.zeros(4).__dlpack__(max_version=max_version)
        address = ctypes.pythonapi.PyCapsule_GetPointer
        address.restype, address.argtypes = ctypes.c_void_p, (ctypes.py_object, ctypes.c_char_p)
        device_type = address(capsule, b"dltensor_versioned") + 40
        ctypes.c_int.from_address(device_type).value = 2
        return capsule

try:
    fusedops.softmax(OnGpu(), 0, out=OnGpu())
except RuntimeError as error:
    print(error)
"""


@pytest.mark.skipif(not _C.CUDA_ARCHITECTURES, reason="needs a build with CUDA")
def test_an_old_driver_is_named_with_the_remedy(tmp_path):
    driver = "int cuDriverGetVersion(int* version) { *version = 11040; return 0; }"
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(command, input=driver, text=True, check=True)
    (line,) = run(ON_A_GPU, LD_LIBRARY_PATH=str(tmp_path)).splitlines()
    assert "driver is for CUDA 11.4" in line and "update the driver, or rebuild" in line


@pytest.mark.skipif(
    not _C.CUDA_ARCHITECTURES or torch.cuda.is_available(), reason="needs CUDA code and no driver"
)
def test_a_missing_driver_is_named():
    assert "no NVIDIA driver" in run(ON_A_GPU)
