"""What training costs on this machine: how many tokens fit in one pass, and how long an update takes."""

import math
import statistics
import time

import numpy as np
import torch

from gptcli.data.corpus.batches import TextBatches
from gptcli.model import GptcliConfig, GptcliForCausalLM
from gptcli.model.backbone import GptcliPreTrainedModel
from gptcli.settings import Training
from gptcli.system.hardware import Hardware
from gptcli.system.memory import available_bytes
from gptcli.training.updates import Updates, open_updates

# Tokens × width. A larger pass takes more memory and is no faster.
_LARGEST_PASS = {"cpu": 2**20, "mps": 2**22, "cuda": 2**26}
_LEAST_TOKENS = 64
_BYTES_PER_PARAMETER = 20  # gradient, two Adam moments, a low-precision copy, and temporaries


def forward_flops(config: GptcliConfig, length: float, predicts_tokens: bool) -> float:
    """Return the FLOPs for one token of a sequence. Training takes three times as many."""
    width, units = config.n_embd, config.lstm_units
    if config.backbone == "lstm":
        body = 4 * units * (width + units) + units * width
    else:
        body = config.n_layer * (12 * width**2 + int(length) * width)  # causal attention is half of the square
    return 2.0 * (body + predicts_tokens * config.vocab_size * width)


def matmul_flops_per_second(hardware: Hardware) -> float:
    size = 1024 if hardware.device.type == "cpu" else 4096
    matrix, times = torch.ones(size, size, device=hardware.device), []
    with hardware.autocast():
        matrix = matrix @ matrix  # now in the precision of training
        for _ in range(8):
            began = time.perf_counter()
            (matrix @ matrix)[0, 0].item()
            times.append(time.perf_counter() - began)
    return 2 * size**3 / min(times)


def time_an_update(updates: Updates, patience_seconds: float) -> float:
    """Time real updates at a rate of zero, which leaves the weights as they are."""
    times: list[float] = []
    while updates.hardware.on_main(lambda: len(times) < 3 or sum(times[1:]) < patience_seconds):
        began = time.perf_counter()
        updates.apply(updates.compute(len(times)), rate_factor=0.0)
        times.append(time.perf_counter() - began)
    return updates.hardware.on_main(lambda: statistics.mean(times[len(times) // 2 :]))  # the first ones warm up


def pretraining_tokens_per_second(
    config: GptcliConfig, settings: Training, hardware: Hardware, patience_seconds: float
) -> float:
    """Time a new model of this shape on random tokens."""
    model, tokens = GptcliForCausalLM(config), settings.batch_size * config.n_positions
    ids = np.random.default_rng(0).integers(config.vocab_size, size=4 * tokens + 100)
    batches = TextBatches(ids, config.n_positions, 0.01, settings.batch_size, 0)
    with open_updates(model, batches, settings, hardware, fitting_tokens(model, hardware, False)) as updates:
        return tokens / time_an_update(updates, patience_seconds)


def fitting_tokens(model: GptcliPreTrainedModel, hardware: Hardware, gradient_checkpointing: bool) -> int:
    """Return a power of two, so that the budget does not move with every change in free memory.

    A CPU's system kills where a GPU refuses, so the first guess has to be safe.
    """
    config = model.config
    element = 4 if hardware.precision == "fp32" else 2
    if config.backbone == "lstm":
        per_token = 24 * config.lstm_units * element
    else:
        per_layer = (20 * element + 12) * config.n_embd + (element + 1) * config.n_head * min(config.n_positions, 512)
        per_token = per_layer * (2 if gradient_checkpointing else config.n_layer + 1)
    per_token *= 2 if config.backbone == "stock" else 1  # plain PyTorch keeps more for the backward pass
    per_token += config.vocab_size * element
    spare = 0.8 * available_bytes(hardware.device) - _BYTES_PER_PARAMETER * model.num_parameters(only_trainable=True)
    tokens = 2 ** int(math.log2(_LARGEST_PASS[hardware.device.type] / max(config.n_embd, 256)))
    while tokens > _LEAST_TOKENS and tokens * per_token > spare:
        tokens //= 2
    return tokens
