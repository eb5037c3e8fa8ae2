"""Muon (Jordan et al. 2024): momentum, with each matrix's update made nearly orthogonal.

`torch.optim.Muon` is the reference. It always multiplies in bf16, which a CPU without bf16 instructions emulates, at
over 8 seconds for one update of `small-fast`. This one takes its precision from the run.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

_MOMENTUM = 0.95
_ITERATIONS = 5
_POLYNOMIAL = (3.4445, -4.7750, 2.0315)  # applied to a singular value again and again, it ends near 1
_ADAM_RMS = 0.2  # updates are scaled to the size that AdamW's have, so that the two rates mean the same


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Move all singular values of each matrix in a stack towards 1, by Newton-Schulz iteration."""
    if matrices.shape[-2] > matrices.shape[-1]:
        return orthogonalise(matrices.mT, dtype).mT  # the smaller Gram matrix is cheaper
    x = (matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp_min(1e-7)).to(dtype)
    linear, cubic, quintic = _POLYNOMIAL
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: Sequence[Tensor], lr: float, weight_decay: float, dtype: torch.dtype) -> None:
        by_shape = defaultdict(list)
        for matrix in matrices:
            by_shape[matrix.shape].append(matrix)
        super().__init__([{"params": same} for same in by_shape.values()], {"lr": lr, "weight_decay": weight_decay})
        self._dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            matrices, rate = group["params"], group["lr"]
            updates = orthogonalise(torch.stack([self._look_ahead(matrix) for matrix in matrices]), self._dtype)
            size = _ADAM_RMS * max(matrices[0].shape) ** 0.5
            for matrix, update in zip(matrices, updates, strict=True):
                matrix.mul_(1 - rate * group["weight_decay"]).sub_(update, alpha=rate * size)

    def _look_ahead(self, matrix: Tensor) -> Tensor:
        """Add the gradient to the momentum, and return Nesterov's mix of the two."""
        assert matrix.grad is not None
        state = self.state[matrix]
        if not state:
            state["momentum"] = torch.zeros_like(matrix)
        return matrix.grad.lerp(state["momentum"].lerp_(matrix.grad, 1 - _MOMENTUM), _MOMENTUM)
