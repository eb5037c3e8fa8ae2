"""The cost of training on this machine: how many tokens fit in a micro-batch, and how long a step takes."""

import json
import math
import statistics
import time
from functools import lru_cache

import numpy as np
import torch

from gptcli.data.batching import BatchSource
from gptcli.data.corpus.batches import TextBatches
from gptcli.model import GptcliConfig, GptcliForCausalLM, GptcliModel
from gptcli.model.fast.lm_loss import logits_bytes
from gptcli.settings import Execution, Training
from gptcli.system.hardware import Hardware
from gptcli.system.memory import available_bytes
from gptcli.training.loop import Trainable, Trainer, open_trainer
from gptcli.training.recovery import update_within_memory

# Tokens × width. A larger pass takes more memory and is no faster.
_MAX_PASS_SIZE = {"cpu": 2**20, "mps": 2**22, "cuda": 2**26}
_MIN_TOKENS = 64
_BYTES_PER_PARAMETER = 20  # gradient, two Adam moments, a low-precision copy, and temporaries
# Narrow models spend their time outside the products, and the more so the faster those are.
_WIDTH_AT_HALF_PEAK = {"cpu": 170, "cpu in bf16": 330, "mps": 1000, "cuda": 1200}


def tokens_per_pass(model: Trainable, hardware: Hardware) -> int:
    """Choose the tokens in a micro-batch: a power of two, so that small changes in free memory do not move it.

    On a CPU, running out of memory kills the process, so the first guess has to be safe.
    """
    element_bytes = 4 if hardware.precision == "fp32" else 2
    per_token = model.transformer.bytes_per_token(element_bytes, model.is_activation_checkpointing)
    vocab_size, trained = model.config.vocab_size, model.num_parameters(only_trainable=True)
    if not model.config.kernels:
        per_token += 3 * 4 * vocab_size  # the whole logits, their softmax and its gradient
    spare = 0.8 * available_bytes(hardware.device) - _BYTES_PER_PARAMETER * trained
    if hardware.precision != "fp32":
        spare -= element_bytes * (model.num_parameters() - trained)  # frozen weights get a low-precision copy too
    tokens = 2 ** int(math.log2(_MAX_PASS_SIZE[hardware.device.type] / max(model.config.n_embd, 256)))
    while tokens > _MIN_TOKENS and tokens * per_token + logits_bytes(tokens, vocab_size, hardware.device) > spare:
        tokens //= 2
    return tokens


def forward_flops(config: GptcliConfig, length: float, predicts_tokens: bool) -> float:
    """Return the FLOPs for one token of a sequence. Training takes three times as many."""
    blocks = _empty_backbone(config.to_json_string(use_diff=False)).flops_per_token(length)
    return blocks + (2.0 * config.vocab_size * config.n_embd if predicts_tokens else 0.0)


@lru_cache(maxsize=32)
def _empty_backbone(config: str) -> GptcliModel:
    with torch.device("meta"):
        return GptcliModel(GptcliConfig(**json.loads(config)))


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


def rough_share_of_peak(config: GptcliConfig, hardware: Hardware) -> float:
    """Guess how much of the matrix product's speed a model reaches, where there is no time to measure it."""
    kind = hardware.device.type
    half = _WIDTH_AT_HALF_PEAK.get(f"{kind} in {hardware.precision}", _WIDTH_AT_HALF_PEAK[kind])
    return config.n_embd / (config.n_embd + half)


def time_an_update(trainer: Trainer, patience_seconds: float) -> float:
    """Time real steps at a learning rate of zero and then reset the optimizer, so the run is unchanged."""
    times: list[float] = []
    while trainer.hardware.on_main(lambda: len(times) < 3 or sum(times[1:]) < patience_seconds):
        began = time.perf_counter()
        update_within_memory(trainer, len(times), lr_factor=0.0)
        times.append(time.perf_counter() - began)
    trainer.optimizer.load({})
    return trainer.hardware.on_main(lambda: statistics.mean(times[len(times) // 2 :]))  # the first ones warm up


def seconds_per_update(
    model: Trainable, source: BatchSource, settings: Training, hardware: Hardware, patience_seconds: float
) -> float:
    execution = Execution(micro_batch_tokens=tokens_per_pass(model, hardware))
    with open_trainer(model, source, settings, hardware, execution) as trainer:
        return time_an_update(trainer, patience_seconds)


def pretraining_tokens_per_second(
    config: GptcliConfig, settings: Training, hardware: Hardware, patience_seconds: float
) -> float:
    """Time a new model of this shape on random tokens."""
    tokens = settings.batch_size * config.n_positions
    ids = np.random.default_rng(0).integers(config.vocab_size, size=4 * tokens + 100)
    batches = TextBatches(ids, config.n_positions, 0.01, settings.batch_size, 0)
    return tokens / seconds_per_update(GptcliForCausalLM(config), batches, settings, hardware, patience_seconds)
