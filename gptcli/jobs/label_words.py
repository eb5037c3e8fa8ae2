"""A classifier from no labelled rows at all: a language model, a prompt, and the names of the classes."""

import torch

from gptcli.jobs.finetune_prompt import PROMPTS, label_in_words, prompt_pieces, vectors_of
from gptcli.model.head_start import head_from_words
from gptcli.model.weights.transfer import start_task_model
from gptcli.runs.models import StoredModel
from gptcli.scoring.predictions import Predictor
from gptcli.system.hardware import Hardware

_MOST_TOKENS = 512


def label_predictor(stored: StoredModel, labels: list[str], texts: list[str], hardware: Hardware) -> Predictor:
    """`texts` are a sample of those to be sorted. They show which names the model favours whatever it reads."""
    pieces, names = prompt_pieces(PROMPTS["classification"], "classification"), list(map(label_in_words, labels))
    tokenizer = stored.tokenizer.with_prompt(*pieces)
    config = stored.config_with(task_format="classification", prompt=pieces, id2label=dict(enumerate(labels)))
    model = start_task_model(config, stored.weights(), range(tokenizer.size, tokenizer.size), None, stored.name)
    predictor = Predictor(hardware.place(model), tokenizer, min(config.n_positions, _MOST_TOKENS), hardware)

    output_embeddings = model.transformer.output_layer().weight.detach().cpu()
    words = [output_embeddings[ids].mean(dim=0) for ids in tokenizer.encode([f" {name}" for name in names])]
    weights = head_from_words(vectors_of([*texts, *names], predictor), torch.stack(words))
    model.score.load_state_dict({"weight": weights})
    return predictor
