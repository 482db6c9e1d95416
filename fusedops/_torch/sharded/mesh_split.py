"""How a call on DTensors is shared out over their mesh."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

# For each dim of a tensor, the dim of the call that it runs along, or None.
Dims = Sequence[int | None]


class Split:
    """Each dim of the mesh shards one dim of the call, or none.

    The call follows the shards that its `leaders` already have, along the dims that they list.
    One dim of the mesh at most shards a dim that is `reduced`. All else is gathered.
    """

    def __init__(
        self,
        operands: Sequence[Any],
        leaders: Sequence[tuple[Any, Dims]],
        reduced: Sequence[int] = (),
    ) -> None:
        meshes = [each.device_mesh for each in operands if isinstance(each, DTensor)]
        if any(each != meshes[0] for each in meshes):
            raise RuntimeError("the DTensors are on different meshes: expected one")
        self._mesh = meshes[0]
        self._dims: list[int | None] = [None] * self._mesh.ndim
        self._reducing: int | None = None
        for leader, dims in leaders:
            for axis, placement in enumerate(getattr(leader, "placements", ())):
                dim = dims[placement.dim] if type(placement) is Shard else None
                if self._dims[axis] is not None or (dim in reduced and self._reducing is not None):
                    continue
                self._dims[axis] = dim
                self._reducing = axis if dim in reduced else self._reducing

    def _group_of(self, axis: int) -> str:
        return self._mesh.get_group(axis).group_name

    @property
    def reducing_group(self) -> str | None:
        return None if self._reducing is None else self._group_of(self._reducing)

    @property
    def other_groups(self) -> list[str]:
        axes = [axis for axis, dim in enumerate(self._dims) if dim is not None]
        return [self._group_of(axis) for axis in axes if axis != self._reducing]

    def uneven_start(self, size: int) -> int | None:
        """Where this rank's shard of the reduced dim starts, unless the shards are equal."""
        ranks = self._mesh.size(self._reducing)
        if size % ranks == 0:
            return None
        return min(self._mesh.get_local_rank(self._reducing) * -(-size // ranks), size)

    def _placements(self, dims: Dims) -> list[Any]:
        return [
            Shard(list(dims).index(dim)) if dim is not None and dim in dims else Replicate()
            for dim in self._dims
        ]

    def local(self, operand: Any, dims: Dims, is_summed: bool = False) -> Any:
        """A plain tensor counts as replicated. With `is_summed`, the operator itself sums the
        operand's gradient over the reducing group."""
        if operand is None:
            return None
        if not isinstance(operand, DTensor):
            operand = DTensor.from_local(operand, self._mesh, self._placements([]), run_check=False)
        placements = self._placements(dims)
        gradient = list(placements)
        for axis, dim in enumerate(self._dims):
            is_whole = dim is None or dim in dims or (is_summed and axis == self._reducing)
            gradient[axis] = gradient[axis] if is_whole else Partial()
        return operand.redistribute(self._mesh, placements).to_local(grad_placements=gradient)

    def whole(self, result: Tensor | None, dims: Dims, shape: Sequence[int]) -> Any:
        if result is None:
            return None
        stride = torch.empty(shape, device="meta").stride()
        placements = self._placements(dims)
        return DTensor.from_local(
            result.contiguous(), self._mesh, placements, shape=torch.Size(shape), stride=stride
        )


def gathered_whole(operand: Tensor) -> Tensor:
    return operand.full_tensor() if isinstance(operand, DTensor) else operand
