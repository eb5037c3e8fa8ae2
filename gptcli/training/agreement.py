"""Compare the kernels with the plain formulas on a small random model. Every run and `check` do this."""

import copy
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gptcli.data.batching import Batch, MicroBatcher
from gptcli.data.corpus.batches import TextBatches
from gptcli.data.tasks.batches import TaskBatches
from gptcli.data.tasks.examples import Example, Format
from gptcli.data.tasks.inputs import Inputs
from gptcli.data.tokenizer import Tokenizer
from gptcli.errors import UsageError
from gptcli.model import GptcliConfig, GptcliForCausalLM
from gptcli.model.fast.attention import attention_kernel
from gptcli.model.fast.dropout import dropout
from gptcli.model.heads import TaskModel, task_model_class
from gptcli.model.weights.lora import add_lora
from gptcli.scoring.likelihood import mean_loss, window_losses
from gptcli.scoring.predictions import Predictor
from gptcli.system.hardware import Hardware
from gptcli.training.loop import Trainable

_LENGTH, _EXAMPLES = 200, 3
_LOSS_SCALE = 64.0  # keeps fp16's gradients in range
# The small model has a shape of its own, and every other field of the config is the run's.
_NOT_CARRIED = ("stock", "n_inner", "prompt", "class_weights", "lora_rank", "base_model", "task_format")


def require_kernels_to_match_formulas(config: GptcliConfig, hardware: Hardware) -> None:
    """Refuse to train if a formula that a kernel replaces was edited, as training would ignore the edit."""
    if not config.kernels:
        return
    shape = {key: getattr(config, key) for key in GptcliConfig.__annotations__ if key not in _NOT_CARRIED}
    shape["backbone"] = "transformer" if config.stock else config.backbone  # others are checked as they load
    with torch.random.fork_rng(devices=[]):
        error = kernel_error(hardware.plain(), config.task_format, **shape)
    if not error < 1e-3:
        raise UsageError(
            "The model's code has been changed: its formulas no longer agree with the kernels that replace them, "
            "so training would ignore the change. To train through the formulas, add --set kernels=false."
        )


def kernel_error(hardware: Hardware, format: Format | None, **changes: Any) -> float:
    """Return the largest relative error of the loss, its gradient and the scores, against the formulas' in fp32."""
    torch.default_generator.manual_seed(0)
    shape: dict[str, Any] = changes | {"vocab_size": 260, "n_positions": _LENGTH, "n_layer": 2, "lstm_units": 32}
    shape |= {} if shape.get("stock") else {"n_embd": 32, "n_head": 2}
    shape |= {"dropout": 0.0, "head_dropout": 0.0, "initializer_range": 0.1, "target_mean": 0.0, "target_std": 1.0}
    shape |= {"bos_token_id": None, "eos_token_id": None, "pad_token_id": _tokenizer().task_ids[1]}
    if hardware.device.type == "cpu" and not shape.get("stock"):
        shape["dropout"] = 1e-9  # this drops nothing, but selects the attention kernel that dropout needs
    config = GptcliConfig(**shape, task_format=format)
    plain = task_model_class(config)(config) if format else GptcliForCausalLM(config)
    if config.lora_rank and isinstance(plain, TaskModel):
        add_lora(plain, config.lora_rank, ())
        for weight in (weight for name, weight in plain.named_parameters() if "lora_B" in name):
            torch.nn.init.normal_(weight, std=0.02)  # at zero, as LoRA starts, half of its gradients would be zero
    fast = hardware.place(copy.deepcopy(plain))
    plain.config.kernels = False
    for module in plain.modules():
        vars(module).pop("forward", None)  # the LoRA kernel gives way to PEFT's own code
    pairs = zip(_results(fast, hardware), _results(plain, hardware.plain()), strict=True)
    return _worst(*(((actual - expected).norm() / expected.norm()).item() for actual, expected in pairs))


def loss_and_gradient(model: Trainable, batch: Batch, hardware: Hardware) -> tuple[Tensor, Tensor]:
    with hardware.autocast():
        loss = model(flat=batch.to(hardware.device))["loss"]
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(_LOSS_SCALE * loss, trained, materialize_grads=True)
    return loss.detach().cpu(), torch.cat([gradient.flatten() for gradient in gradients]).cpu()


def _results(model: Trainable, hardware: Hardware) -> list[Tensor]:
    """Return the loss and gradient on one invented batch, and what scoring finds."""
    random, whole = np.random.default_rng(0), MicroBatcher(10 * _LENGTH * _EXAMPLES)
    if isinstance(model, GptcliForCausalLM):
        ids = random.integers(257, size=9000)
        batch: Batch = TextBatches(ids, _LENGTH, 0.01, _EXAMPLES, 0).micro_batches(0, whole)[0]
        scores: Any = mean_loss(window_losses(model, [ids[:_LENGTH]], _LENGTH, _LENGTH, hardware))[0]
        return [*loss_and_gradient(model, batch, hardware), torch.tensor(scores)]

    format: Any = model.config.task_format
    texts = ["".join(random.choice(["a", "b"], size)) for size in (150, 20, 60, 9, 3, 4, 5)]  # answers begin alike
    choices = tuple(texts[-3:]) if format == "multiple-choice" else ()
    examples = [Example((texts[n], texts[n + 1])[: 1 if format == "classification" else 2], choices) for n in range(3)]
    prompt = model.config.prompt  # the prompt method has no auxiliary loss, and so takes other shortcuts
    tokenizer, lm_coef = (_tokenizer().with_prompt(*prompt), 0.0) if prompt else (_tokenizer(), 0.5)
    inputs, labels = Inputs(examples, format, tokenizer, _LENGTH), torch.arange(_EXAMPLES) % 2
    source = TaskBatches(inputs, labels, _EXAMPLES, 0, lm_coef, model.transformer.can_share_prefixes)
    batch = source.micro_batches(0, whole)[0]
    scores = [answer.probabilities for answer in Predictor(model, tokenizer, _LENGTH, hardware)(examples).answers]
    return [*loss_and_gradient(model, batch, hardware), torch.tensor(scores)]


def dropout_error(hardware: Hardware, p: float = 0.25) -> float:
    """Return the largest error of both dropout kernels, in the fraction dropped and in the mean."""
    torch.manual_seed(0)
    ones = torch.ones(16384, 8, 1, 8, device=hardware.device, requires_grad=True)
    outputs = [dropout(ones, p), attention_kernel(ones, ones, ones, None, p)]  # one key has a weight of 1
    errors = [(abs((x == 0).float().mean().item() - p), abs(x.mean().item() - 1)) for x in outputs]
    return _worst(*errors[0], *errors[1])


@cache
def _tokenizer() -> Tokenizer:
    return Tokenizer.learn([], 257).with_task_tokens()


def _worst(*errors: float) -> float:
    return float(np.max(errors))  # unlike `max`, this passes a NaN on
