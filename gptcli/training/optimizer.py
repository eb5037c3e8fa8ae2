"""Optimizers and learning-rate schedules."""

import math

import torch
from torch import Tensor, nn

from gptcli.settings import PretrainSettings, Training
from gptcli.training.muon import Muon

_DECAY_SHARE = 0.5  # of a hold-decay run


def warmup_steps(settings: Training, steps: int) -> int:
    return math.ceil(settings.warmup * steps) if settings.warmup_steps is None else settings.warmup_steps


def peak_rate(settings: Training, steps: int) -> float:
    """Return the rate that the run rises to: `lr`, unless a short warm-up lowers it."""
    return settings.lr * _peak_factor(settings, steps)


def _peak_factor(settings: Training, steps: int) -> float:
    """It is how fast the rate rises that stalls a post-norm model."""
    if not isinstance(settings, PretrainSettings) or (settings.backbone, settings.norm) != ("transformer", "post"):
        return 1.0
    return min(1.0, max(warmup_steps(settings, steps), 1) / max(settings.full_rate_warmup, 1))


def rate_factor(settings: Training, step: int, steps: int) -> float:
    """Return the share of `lr` for an update, counted from 0. No update is wasted on a rate of zero."""
    return _peak_factor(settings, steps) * _schedule(settings, step, steps)


def _schedule(settings: Training, step: int, steps: int) -> float:
    warmup = warmup_steps(settings, steps)
    if step < warmup:
        return (step + 1) / warmup
    done = (step - warmup) / (steps - warmup)
    if settings.schedule == "cosine":
        return 0.5 * (1 + math.cos(math.pi * done))
    return 1 - done if settings.schedule == "linear" else min(1.0, (1 - done) / _DECAY_SHARE)


class Optimizer:
    """Fused AdamW, with Muon for the blocks' matrices if the settings ask for it."""

    def __init__(self, model: nn.Module, settings: Training, precision: str) -> None:
        named = dict(model.named_parameters())
        for_muon = {name for name, p in named.items() if settings.optimizer == "muon" and ".h." in name and p.ndim == 2}
        for_adam = [parameter for name, parameter in named.items() if name not in for_muon]
        groups = [
            {"params": [p for p in for_adam if p.ndim > 1], "weight_decay": settings.weight_decay},
            {"params": [p for p in for_adam if p.ndim == 1], "weight_decay": 0.0},
        ]
        betas = (settings.beta1, settings.beta2)
        self._parts: list[torch.optim.Optimizer] = [
            torch.optim.AdamW(groups, settings.lr, betas, settings.epsilon, fused=True)
        ]
        if for_muon:
            matrices = [parameter for name, parameter in named.items() if name in for_muon]
            dtype = torch.bfloat16 if precision == "bf16" else torch.float32
            self._parts.append(Muon(matrices, settings.muon_lr or settings.lr, settings.weight_decay, dtype))

    def step(self, factor: float) -> None:
        for part in self._parts:
            for group in part.param_groups:
                group["lr"] = factor * part.defaults["lr"]
            part.step()

    def state(self) -> dict[str, Tensor]:
        """Return the state as plain named tensors, which need no pickle."""
        return {
            f"{number}.{index}.{key}": tensor
            for number, part in enumerate(self._parts)
            for index, entries in part.state_dict()["state"].items()
            for key, tensor in entries.items()
        }

    def load(self, tensors: dict[str, Tensor]) -> None:
        states: list[dict[int, dict[str, Tensor]]] = [{} for _ in self._parts]
        for name, tensor in tensors.items():
            number, index, key = name.split(".")
            states[int(number)].setdefault(int(index), {})[key] = tensor.clone()  # not mapped from the checkpoint
        for part, state in zip(self._parts, states, strict=True):
            part.load_state_dict({"state": state, "param_groups": part.state_dict()["param_groups"]})
