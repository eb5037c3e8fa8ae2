"""How far the fast paths lie from the plain `forward`, on a small random model. `gptcli check` asks this."""

import copy
import random
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from gptcli.data.batching import BatchSource
from gptcli.data.corpus.batches import TextBatches
from gptcli.data.tasks.batches import TaskBatches
from gptcli.data.tasks.examples import Example, Format
from gptcli.data.tasks.inputs import Inputs
from gptcli.data.tokenizer import Tokenizer
from gptcli.model import GptcliConfig, GptcliForCausalLM
from gptcli.model.fast.attention import attend
from gptcli.model.fast.dropout import dropout
from gptcli.model.heads import task_model_class
from gptcli.runs.checkpoints import TrainingState
from gptcli.scoring.likelihood import text_loss
from gptcli.scoring.predictions import Predictor
from gptcli.settings import Training
from gptcli.system.hardware import Hardware
from gptcli.training.updates import Trainable, open_updates

_LENGTH, _EXAMPLES, _MICRO_BATCH_TOKENS = 200, 6, 500


def language_model_error(hardware: Hardware, **shape: Any) -> float:
    """Compare the gradient of L1, and the loss as scoring finds it."""
    model = GptcliForCausalLM(_config(**shape))
    ids = np.random.default_rng(0).integers(257, size=9000)
    batches = TextBatches(ids, _LENGTH, 0.01, 3, 0)
    windows = np.stack([ids[start : start + _LENGTH + 1] for start in batches.starts(0)])
    loss = model(torch.tensor(windows), labels=torch.tensor(windows)).loss
    fast = hardware.place(copy.deepcopy(model))
    scored, _ = text_loss(fast, list(windows), _LENGTH, _LENGTH, hardware)
    return _worst(_gradient_error(model, loss, fast, batches, hardware), abs(scored / loss.item() - 1))


def task_error(hardware: Hardware, format: Format, **shape: Any) -> float:
    """Compare the gradient of L3, and the probabilities that `predict` gives."""
    tokenizer, examples = Tokenizer.learn([], 257).with_task_tokens(), _examples(format)
    inputs, labels = Inputs(examples, format, tokenizer, _LENGTH), torch.tensor([e.label for e in examples])
    config = _config(task_format=format, pad_token_id=inputs.special.delimiter, **shape)
    model = task_model_class(config)(config)
    sequences = [torch.tensor(ids) for number in range(len(inputs)) for ids in inputs.sequences(number)]
    ids = pad_sequence(sequences, batch_first=True, padding_value=-1).unflatten(0, (len(inputs), -1))
    plain = model(ids.clamp_min(0), ids >= 0, labels, lm_coef=0.5)
    fast = hardware.place(copy.deepcopy(model))
    answers = Predictor(fast, tokenizer, _LENGTH, hardware)(examples).answers
    scoring = _distance(torch.tensor([answer.probabilities for answer in answers]), plain.logits.softmax(-1))
    batches = TaskBatches(inputs, labels, _EXAMPLES, 0, 0.5, fast.transformer.can_share_prefixes)
    return _worst(_gradient_error(model, plain.loss, fast, batches, hardware), scoring)


def dropout_error(hardware: Hardware, rate: float = 0.25) -> float:
    """Compare the share that is dropped with the rate, and the mean with 1, in both kinds of dropout."""
    torch.manual_seed(0)
    ones = torch.ones(16384, 1, 3 * 8 * 8, device=hardware.device, requires_grad=True)
    outputs = [dropout(ones, rate), attend(ones, 8, None, rate)]  # with one key, a head's only weight is 1
    errors = [(abs((x == 0).float().mean().item() - rate), abs(x.mean().item() - 1)) for x in outputs]
    return _worst(*errors[0], *errors[1])


def _config(**shape: Any) -> GptcliConfig:
    torch.manual_seed(0)
    small: dict[str, Any] = {"vocab_size": 260, "n_positions": _LENGTH + 1, "n_embd": 32, "n_layer": 2, "n_head": 2}
    return GptcliConfig(**small | shape, lstm_units=32, dropout=0.0, head_dropout=0.0, initializer_range=0.1)


def _examples(format: Format) -> list[Example]:
    generator = random.Random(0)

    def text(longest: int) -> str:  # of two letters, so that answers often begin alike
        return "".join(generator.choices("ab", k=generator.randint(1, longest)))

    answers = 3 if format == "multiple-choice" else 0
    return [Example((text(150), text(30)), tuple(text(5) for _ in range(answers)), n % 2) for n in range(_EXAMPLES)]


def _gradient_error(model: Trainable, loss: Tensor, fast: Trainable, source: BatchSource, hardware: Hardware) -> float:
    expected = torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, list(model.parameters()))])
    with open_updates(fast, source, Training(clip_norm=1e9), hardware, _MICRO_BATCH_TOKENS) as updates:
        updates.restore(TrainingState(loss_scale=64.0), {})
        updates.compute(0)
        actual = torch.cat([p.grad.flatten() for p in updates.trained if p.grad is not None])
    return _distance(actual.cpu(), expected)


def _distance(actual: Tensor, expected: Tensor) -> float:
    return ((actual - expected).norm() / expected.norm()).item()


def _worst(*errors: float) -> float:
    return float(np.max(errors))  # unlike `max`, this passes a NaN on
