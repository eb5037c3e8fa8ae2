"""Model sizing for `--preset auto`: the largest model that gets enough tokens in the given time and corpus."""

from collections.abc import Callable
from typing import Any

from gptcli.settings import PretrainSettings

_SHAPE = ("layers", "width", "heads", "context", "vocab_size", "batch_size")
CHOSEN_KEYS = (*_SHAPE, "dropout", "finetune_lr")
# In small models the output layer is most of the work. Only widths 96 and 128 have been compared at equal times.
_SIZES = [
    (2, 64, 2, 64, 2048, 32),
    (2, 96, 2, 128, 4096, 16),
    (2, 128, 2, 128, 4096, 16),
    (3, 160, 2, 128, 4096, 16),
    (4, 192, 3, 128, 8192, 32),
    (6, 256, 4, 256, 8192, 32),
    (8, 384, 6, 512, 16384, 32),
    (10, 512, 8, 512, 32768, 64),
    (12, 768, 12, 1024, 32768, 128),
]
_MIN_TOKENS_PER_PARAMETER = 2
_CHARS_PER_TOKEN = 3.7
_MAX_USEFUL_EPOCHS = 4  # after these a model begins to memorise the text


def choose_size(
    settings: PretrainSettings, corpus_chars: int, speed_of: Callable[[PretrainSettings], float]
) -> dict[str, Any]:
    """Measure the speed of ever larger models, and stop before the first that would see too few tokens."""
    assert settings.minutes is not None
    useful_tokens = _MAX_USEFUL_EPOCHS * corpus_chars / _CHARS_PER_TOKEN
    chosen: dict[str, Any] = {}
    tokens = 0.0
    for size in _SIZES:
        shape = dict(zip(_SHAPE, size, strict=True))
        parameters = 12 * shape["layers"] * shape["width"] ** 2 + shape["vocab_size"] * shape["width"]
        needed = _MIN_TOKENS_PER_PARAMETER * parameters
        if chosen and min(tokens, useful_tokens) < needed:
            break
        affordable = 60 * settings.minutes * speed_of(settings.model_copy(update=shape | {"dropout": 0.0}))
        if chosen and affordable < needed:
            break
        chosen, tokens = shape, affordable
    return chosen | {"dropout": 0.1 if tokens > useful_tokens else 0.0, "finetune_lr": round(0.1 / chosen["width"], 6)}
