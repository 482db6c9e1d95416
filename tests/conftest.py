import ctypes

import neon
import pytest
import torch
from hypothesis import HealthCheck, settings

from build_support.emulator import build_emulator
from fusedops import _C, _plans

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
pytest.register_assert_rewrite(
    "oracle", "token_oracle", "linear_oracle", "option_oracle", "head_oracle", "soft_oracle"
)

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
INSTRUCTION_SETS = _C.instruction_sets() + ["qemu"] * ("neon" not in _C.instruction_sets())
# Few enough that small inputs need every way of splitting a slice.
EMULATED_MULTIPROCESSORS = 4


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


def pytest_runtest_teardown(item):
    # Test processes share one card, and each would keep its largest test's memory.
    if item.get_closest_marker("gpu") and torch.cuda.is_initialized():
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def emulator():
    """The address of the CUDA back end's table, with its kernels built for the host."""
    library = ctypes.CDLL(str(build_emulator()))
    return ctypes.addressof(ctypes.c_void_p.in_dll(library, "fo_cuda_backend"))


@pytest.fixture(scope="session")
def neon_server():
    if not neon.is_available():
        pytest.skip(f"needs {neon.COMPILER} and {neon.QEMU}")
    server = neon.Server()
    yield server
    server.process.communicate()


def enter_backend(request):
    if request.param == "cuda":
        yield "cuda"
        return
    if request.param == "qemu":
        with request.getfixturevalue("neon_server").standing_in():
            yield "cpu"
        return
    choices = {"instruction_set": request.param}
    if request.param == "emulated":
        table = request.getfixturevalue("emulator")
        choices = {"backend": table, "multiprocessors": EMULATED_MULTIPROCESSORS}
    with _plans.forced(**choices):
        yield "cpu"


@pytest.fixture(params=[*INSTRUCTION_SETS, "emulated", CUDA])
def device(request):
    """Each back end and each instruction set in turn, as the device to put tensors on."""
    yield from enter_backend(request)


@pytest.fixture(params=INSTRUCTION_SETS)
def cpu(request):
    yield from enter_backend(request)


@pytest.fixture(params=["emulated", CUDA])
def kernel_device(request):
    """The back ends that run the CUDA kernels."""
    yield from enter_backend(request)


@pytest.fixture
def head_device(kernel_device):
    """Those of them that run the fused head."""
    if kernel_device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    if kernel_device == "cuda" and "90" not in _C.CUDA_ARCHITECTURES:
        pytest.skip("needs a build for sm_90")
    return kernel_device


@pytest.fixture(params=["cpu", CUDA])
def real_device(request):
    return request.param


@pytest.fixture(params=["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
def xp(request):
    return pytest.importorskip(request.param)


@pytest.fixture
def far_apart(request, tmp_path):
    """Makes two rows more than 2^32 elements apart. The pages in between are never touched."""
    if "qemu" in request.node.callspec.id:
        pytest.skip("the whole buffer would be copied to qemu")

    def make(device, width):
        gap = 2**32 + 8
        if device == "cpu":
            with (tmp_path / "sparse").open("wb") as file:
                file.truncate(2 * (gap + width))
            buffer = torch.from_file(file.name, shared=True, size=gap + width, dtype=torch.bfloat16)
        else:
            buffer = torch.empty(gap + width, dtype=torch.bfloat16, device=device)
        return buffer.as_strided((2, width), (gap, 1)).copy_(torch.randn(2, width))

    return make
