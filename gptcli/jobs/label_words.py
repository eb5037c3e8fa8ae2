"""A classifier from no labelled rows at all: a language model, a prompt, and the names of the classes."""

from gptcli.jobs.finetune_prompt import default_prompt, label_in_words, prompt_pieces, useful_layers, vectors_of
from gptcli.model.head_start import likeness_to_names
from gptcli.model.weights.transfer import start_task_model, with_first_layers
from gptcli.runs.models import StoredModel
from gptcli.scoring.predictions import Predictor
from gptcli.system.hardware import Hardware

_MOST_TOKENS = 512


def label_predictor(stored: StoredModel, labels: list[str], hardware: Hardware) -> Predictor:
    """Each name is read as a text would be, and a text gets the name that it is most like. No row affects another."""
    max_length = min(stored.config.n_positions, _MOST_TOKENS)
    pieces = prompt_pieces(default_prompt("classification", stored.config, max_length), "classification")
    tokenizer = stored.tokenizer.with_prompt(*pieces)
    layers = with_first_layers(stored.config, useful_layers("classification", stored.config))
    config = stored.config_with(task_format="classification", id2label=dict(enumerate(labels)), **layers)
    model = start_task_model(config, stored.weights(), range(tokenizer.size, tokenizer.size), None, stored.name)
    predictor = Predictor(hardware.place(model), tokenizer, max_length, hardware)

    names = vectors_of(list(map(label_in_words, labels)), predictor).to(hardware.device)
    model.head = lambda vectors, is_present: likeness_to_names(vectors[:, 0], names)  # type: ignore[method-assign]
    return predictor
