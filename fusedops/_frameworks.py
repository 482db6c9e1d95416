"""Questions about PyTorch that are answered without importing it."""

import sys


def is_eager_torch() -> bool:
    """False under torch.compile, which can't trace a call into C."""
    torch = sys.modules.get("torch")
    return torch is not None and not torch.compiler.is_dynamo_compiling()


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)
