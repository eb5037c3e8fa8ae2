"""A low precision turns some models into noise, so each is compared with itself in fp32 before it is used."""

import logging
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from gptcli.model import GptcliModel
from gptcli.model.fast.batch import Targets, TextBatch
from gptcli.model.fast.packing import as_indices, merge, pack
from gptcli.system.hardware import Hardware

log = logging.getLogger(__name__)

_TOKENS, _COMMON_TOKENS = 32, 2000
_MAX_NATS, _MIN_COSINE = 0.1, 0.95  # in bf16, GPT-2 and SmolLM2 stay within 0.03 and above 0.999
_is_unsuited: WeakKeyDictionary[GptcliModel, dict[str, bool]] = WeakKeyDictionary()  # by precision


def suited_to(backbone: GptcliModel, hardware: Hardware, to_train: bool = False) -> Hardware:
    """Return the hardware, in fp32 if its own precision is not named and does not suit. A model is compared once."""
    if hardware.precision == "fp32":
        return hardware
    known, low = _is_unsuited.setdefault(backbone, {}), hardware.precision
    if low not in known:
        fault = next(filter(None, hardware.gather(_disagreement(backbone, hardware, to_train))), None)
        known[low] = fault is not None
        if fault and hardware.is_precision_named:
            log.warning(f"{low} does not suit this model: {fault}. Do not trust the result, or use --precision fp32.")
        elif fault:
            log.info(f"Using fp32, as {low} does not suit this model: {fault}.")
    return hardware.with_precision("fp32") if known[low] and not hardware.is_precision_named else hardware


def settle_for_training(backbone: GptcliModel, hardware: Hardware, earlier: Mapping[str, Any]) -> None:
    """Set the precision of a run. `earlier` describes the hardware on which `auto` has chosen for it before."""
    if not hardware.is_precision_named and earlier.get("name") == hardware.describe()["name"]:
        hardware.precision, hardware.is_precision_named = earlier["precision"], True
    hardware.precision = suited_to(backbone, hardware, to_train=True).precision


def _disagreement(backbone: GptcliModel, hardware: Hardware, to_train: bool) -> str | None:
    """Say how the results differ from fp32's on one short invented sequence, if by more than rounding should."""
    length = min(_TOKENS, backbone.config.n_positions)
    ids = np.random.default_rng(0).integers(min(backbone.config.vocab_size, _COMMON_TOKENS), size=length + 1)
    flat, _ = pack([merge([ids[:-1]])])
    batch = TextBatch(flat, Targets(as_indices([ids[1:]]), None)).to(hardware.device)
    weights = [weight for weight in backbone.blocks.parameters() if to_train and weight.requires_grad]
    exact_scores, exact_gradient = _measure(backbone, batch, weights, hardware.with_precision("fp32"))
    scores, gradient = _measure(backbone, batch, weights, hardware)
    if not exact_scores.isfinite().all():
        return None  # the weights are at fault, which whoever uses them will report
    if not scores.isfinite().all():
        return "its loss is not finite"
    if (nats := float((scores - exact_scores).abs().mean())) > _MAX_NATS:
        return f"a token's loss is {nats:.2f} from fp32's, on average"
    sizes = (_dot(gradient, gradient) * _dot(exact_gradient, exact_gradient)) ** 0.5
    # A gradient that overflows is left to fp16's loss scaler, and passes here as NaN.
    if sizes and (cosine := _dot(gradient, exact_gradient) / sizes) < _MIN_COSINE:
        return f"its gradient has a cosine of {cosine:.2f} with fp32's"
    return None


def _measure(
    backbone: GptcliModel, batch: TextBatch, weights: list[nn.Parameter], hardware: Hardware
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Return each token's log-probability, and the gradient of their sum. No random number is drawn."""
    was_training = backbone.training
    for module in backbone.modules():
        module.training = isinstance(module, nn.RNNBase)  # cuDNN has no backward pass for one that is not
    with torch.set_grad_enabled(bool(weights)), hardware.autocast():
        hidden = backbone.flat_hidden_states(batch.flat)
        # The output layer runs in fp32 both times. Its kernel has a check of its own, and its cost would double this.
        with torch.autocast(hardware.device.type, enabled=False):
            logits = backbone.logits(hidden.float())
            scores = -nn.functional.cross_entropy(logits, batch.targets.tokens, reduction="none")
    gradient = torch.autograd.grad(scores.sum(), weights, materialize_grads=True) if weights else ()
    backbone.train(was_training)
    return scores.detach(), gradient


def _dot(first: tuple[Tensor, ...], second: tuple[Tensor, ...]) -> float:
    return float(sum((one * other).sum() for one, other in zip(first, second, strict=True)))
