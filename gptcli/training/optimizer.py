"""The optimizer: AdamW, and for the faster presets Muon."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gptcli.model.weights.transfer import embeddings_key
from gptcli.settings import Training

_MOMENTUM = 0.95
_ITERATIONS = 5
_POLYNOMIAL = (3.4445, -4.7750, 2.0315)  # applied to a singular value again and again, it ends near 1
_ADAM_RMS = 0.2  # updates are scaled to the size that AdamW's have, so that the two learning rates mean the same


class Optimizer(torch.optim.Optimizer):
    """Fused AdamW, with Muon for the blocks' matrices if the settings ask for it. A loss scaler needs them as one."""

    def __init__(self, model: nn.Module, settings: Training, precision: str) -> None:
        named = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        for_muon = {name for name, p in named.items() if settings.optimizer == "muon" and _is_block_matrix(name, p)}
        embedding_lr = getattr(settings, "embedding_lr", None)
        apart = {embeddings_key(model)} if embedding_lr else set()
        for_adam = [parameter for name, parameter in named.items() if name not in for_muon | apart]
        groups: list[dict[str, Any]] = [
            {"params": [p for p in for_adam if p.ndim > 1], "weight_decay": settings.weight_decay},
            {"params": [p for p in for_adam if p.ndim == 1], "weight_decay": 0.0},  # gains and biases
        ]
        groups += [{"params": [named[key]], "weight_decay": settings.weight_decay, "lr": embedding_lr} for key in apart]
        betas = (settings.beta1, settings.beta2)
        self._parts: list[torch.optim.Optimizer] = [
            torch.optim.AdamW(groups, settings.lr, betas, settings.epsilon, fused=True)
        ]
        if for_muon:
            matrices = [parameter for name, parameter in named.items() if name in for_muon]
            dtype = torch.bfloat16 if precision == "bf16" else torch.float32
            self._parts.append(Muon(matrices, settings.muon_lr or settings.lr, settings.weight_decay, dtype))
        super().__init__([group for part in self._parts for group in part.param_groups], {})
        self._peak_lrs = [group["lr"] for group in self.param_groups]

    def set_lr_factor(self, factor: float) -> None:
        for group, peak in zip(self.param_groups, self._peak_lrs, strict=True):
            group["lr"] = factor * peak

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for part in self._parts:
            part.step()

    def tensors(self) -> dict[str, Tensor]:
        """Return the state as plain named tensors, which need no pickle."""
        return {
            f"{number}.{index}.{key}": tensor
            for number, part in enumerate(self._parts)
            for index, entries in part.state_dict()["state"].items()
            for key, tensor in entries.items()
        }

    def load(self, tensors: dict[str, Tensor]) -> None:
        """Replace the state with copies of these tensors, which may be mapped from a checkpoint's file."""
        parameters = [[p for group in part.param_groups for p in group["params"]] for part in self._parts]
        for part in self._parts:
            part.state.clear()
        for name, tensor in tensors.items():
            number, index, key = name.split(".")
            parameter = parameters[int(number)][int(index)]
            self._parts[int(number)].state[parameter][key] = tensor.to(parameter.device, copy=True)


def _is_block_matrix(name: str, parameter: Tensor) -> bool:
    return (".h." in name or ".layers." in name) and parameter.ndim == 2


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
    """Momentum, with each matrix's update made nearly orthogonal (Jordan et al. 2024).

    `torch.optim.Muon` always multiplies in bf16, which takes seconds on a CPU that lacks it. This takes any precision.
    """

    def __init__(self, matrices: Sequence[Tensor], lr: float, weight_decay: float, dtype: torch.dtype) -> None:
        by_shape = defaultdict(list)
        for matrix in matrices:
            by_shape[matrix.shape].append(matrix)
        super().__init__([{"params": same} for same in by_shape.values()], {"lr": lr, "weight_decay": weight_decay})
        self._dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            matrices, lr = group["params"], group["lr"]
            updates = orthogonalise(torch.stack([self._look_ahead(matrix) for matrix in matrices]), self._dtype)
            size = _ADAM_RMS * max(matrices[0].shape) ** 0.5
            for matrix, update in zip(matrices, updates, strict=True):
                matrix.mul_(1 - lr * group["weight_decay"]).sub_(update, alpha=lr * size)

    def _look_ahead(self, matrix: Tensor) -> Tensor:
        """Add the gradient to the momentum, and return Nesterov's mix of the two."""
        assert matrix.grad is not None
        state = self.state[matrix]
        if not state:
            state["momentum"] = torch.zeros_like(matrix)
        return matrix.grad.lerp(state["momentum"].lerp_(matrix.grad, 1 - _MOMENTUM), _MOMENTUM)
