"""Zero-shot classification for `predict --labels`: a text gets the label whose embedding is most like its own."""

from collections.abc import Sequence
from itertools import combinations

import torch
import torch.nn.functional as F
from torch import Tensor

from gptcli.classifier.prompt import default_prompt, label_embeddings, layers_to_keep, prompt_pieces
from gptcli.classifier.recipe import RECIPE
from gptcli.data.tasks.examples import Format, Schema
from gptcli.data.tasks.labels import label_key
from gptcli.data.tasks.recipe import Task
from gptcli.errors import UsageError
from gptcli.model.weights.transfer import start_task_model, with_first_layers
from gptcli.records import as_list
from gptcli.runs.models import StoredModel
from gptcli.scoring.predictions import Predictor
from gptcli.system.hardware import Hardware

Labels = str | Sequence[str]  # a str has commas between the names
_MAX_TOKENS = 512


def parse_labels(labels: Labels) -> list[str]:
    return [name.strip() for name in (labels.split(",") if isinstance(labels, str) else as_list(labels))]


def zero_shot_task(labels: Labels) -> Task:
    names = parse_labels(labels)
    if len(names) < 2 or not all(names) or len(set(map(label_key, names))) < len(names):
        raise UsageError("--labels takes two or more different names, joined by commas: billing,delivery,login.")
    schema = Schema(format="classification", text_columns=["text"], label_column="label", labels=names)
    return Task(name="labels", format="classification", labels=names, layout=schema)


def frozen_predictor(base: StoredModel, format: Format, hardware: Hardware) -> Predictor:
    """Load a language model with the prompt method's prompt and layers. Only its features are of use, not its head."""
    max_length = min(base.config.n_positions, _MAX_TOKENS)
    tokenizer = base.tokenizer.with_prompt(*prompt_pieces(default_prompt(format, base, max_length), format))
    config = base.config_with(task_format=format, **with_first_layers(base.config, layers_to_keep(format, base)))
    model = start_task_model(config, base.weights(), range(tokenizer.size, tokenizer.size), None, base.name)
    return Predictor(hardware.place(model), tokenizer, max_length, hardware)


def zero_shot_predictor(base: StoredModel, labels: list[str], hardware: Hardware) -> Predictor:
    predictor = frozen_predictor(base, "classification", hardware)
    names = label_embeddings(labels, predictor).to(hardware.device)
    for (one, first), (other, second) in combinations(zip(labels, names, strict=True), 2):
        if torch.allclose(first, second, atol=1e-5):
            raise UsageError(f'This model reads the labels "{one}" and "{other}" alike. Name them in other words.')
    predictor.model.head = lambda vectors, _: zero_shot_logits(vectors[:, 0], names)  # type: ignore[method-assign,assignment]
    return predictor


def zero_shot_logits(vectors: Tensor, names: Tensor) -> Tensor:
    """Return the centred cosine similarity to the label embeddings, scaled to logits. No row affects another."""
    centre = names.mean(dim=0)
    return RECIPE.head.zero_shot_logit_scale * F.normalize(vectors - centre) @ F.normalize(names - centre).T
