"""Verify an export: load it as its users will, and compare its token ids and logits with the run's."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from gptcli.data.tasks.examples import Example
from gptcli.data.tasks.inputs import Inputs
from gptcli.data.tasks.labels import clean_text
from gptcli.errors import RunError, UsageError
from gptcli.runs.examples import find_data
from gptcli.runs.models import StoredModel
from gptcli.system.hardware import Hardware

_AWKWARD_TEXTS = (
    "The film was good.",
    "  Spaces before and after. \t\n",
    "Two  spaces,   three,\n\n    an indent\r\nand a Windows line end.",
    "The CAFÉ didn't cost $1,250.50 — “why…?” 東京 🙂",
    "Decomposed accents: cafe\u0301.\n\n1. A list",
)
_ROWS_TO_COMPARE = 300
_MAX_MEAN_ERROR_IN_8_BITS = 0.05  # of a probability, or of a number in standard deviations of the targets
_REGRESSION_TOLERANCE = 0.1  # a predicted number has changed if it moves by this many standard deviations
_MAX_TOKENS_TO_RUN = 128  # of a longer text, only the ids are compared
_TOLERANCE = 2e-3  # relative; pythia's activations are so large that rounding alone gives 1e-4


def awkward_rows(stored: StoredModel) -> list[tuple[str, ...]]:
    """Return texts, or pairs, on which two programs are likely to tokenize or truncate differently."""
    too_long = "This goes on" + " and on" * stored.max_length + " to its end."
    texts = [*_AWKWARD_TEXTS, "<|extract|> is only text, as are <|endoftext|> and </s>", too_long]
    if stored.config.task_format == "classification":
        return [(text,) for text in texts]
    return [*zip(texts, reversed(texts), strict=True), (texts[0], ""), (texts[0], " ")]


def export_failed(stored: StoredModel, cause: str) -> RunError:
    return RunError(f"Nothing was exported, because {cause}. {stored.name} is unharmed, and gptcli can still use it.")


@torch.no_grad()
def verify_transformers(folder: Path, stored: StoredModel, model: Any) -> None:
    """Raise a RunError unless the folder agrees with `model`, which is the run's classifier or language model."""
    format = model.config.task_format
    kind = AutoModelForSequenceClassification if format else AutoModelForCausalLM
    try:
        exported = kind.from_pretrained(folder, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise export_failed(stored, f"Transformers cannot load it ({str(error).partition(chr(10))[0]})") from error
    for texts in awkward_rows(stored) if format else zip(_AWKWARD_TEXTS):
        if format:
            example = Example(tuple(map(clean_text, texts)))
            inputs = Inputs([example], format, stored.tokenizer, stored.max_length, stored.long_text)
            ids = inputs.sequences(0)[0].tolist()
        else:
            ids = [*stored.tokenizer.text_opening, *stored.tokenizer.encode(texts)[0]][: model.config.n_positions]
        if tokenizer(*texts, truncation=True).input_ids != ids:
            raise export_failed(stored, f"Transformers makes other tokens of {texts[0][:60]!r}")
        if len(ids) > _MAX_TOKENS_TO_RUN:
            continue
        # A classifier has to find the last token behind the padding.
        padding = [tokenizer.pad_token_id] if format and len(ids) < tokenizer.model_max_length else []
        mask = torch.tensor([[1] * len(ids) + [0] * len(padding)])
        logits = exported(torch.tensor([ids + padding]), attention_mask=mask).logits
        expected = model(torch.tensor([ids])).logits
        if not (logits - expected).norm() <= _TOLERANCE * expected.norm().clamp_min(1):
            raise export_failed(stored, f"Transformers gives other logits for {texts[0][:60]!r}")


def verify_onnx(classifier: Any, stored: StoredModel, is_quantized: bool) -> dict[str, int]:
    """Compare an export's `Classifier` with the run, on the run's own rows if it has any, and count the differences."""
    format, examples = stored.task.format, [Example(tuple(map(clean_text, texts))) for texts in awkward_rows(stored)]
    inputs = Inputs(examples, format, stored.tokenizer, stored.max_length, stored.long_text)
    precomputed = len(inputs.special.start) - len(classifier.config["opening"])
    for number, texts in enumerate(awkward_rows(stored)):
        if classifier.token_ids(classifier.clean(texts)) != [
            s[precomputed:].tolist() for s in inputs.sequences(number)
        ]:
            raise export_failed(stored, f"it makes other tokens of {texts[0][:60]!r}")

    examples = _rows_of_run(stored) or examples
    expected = stored.predictor(Hardware("cpu", "fp32"))(examples, "Comparing with the run").answers
    logits = [row for row, _ in classifier.run([example.texts for example in examples])]
    if stored.task.regression:
        errors = [abs(one.value - row[0]) / stored.config.target_std for one, row in zip(expected, logits, strict=True)]
        changed = sum(error > _REGRESSION_TOLERANCE for error in errors)
    else:
        ours, theirs = (
            np.array([one.probabilities for one in expected]),
            np.array(list(map(classifier.probabilities, logits))),
        )
        decide = (lambda rows: rows >= 0.5) if stored.task.is_multi_label else (lambda rows: rows.argmax(1)[:, None])
        errors, changed = abs(ours - theirs).max(axis=1), (decide(ours) != decide(theirs)).any(axis=1).sum()
    if not is_quantized and not np.max(errors) <= _TOLERANCE:
        raise export_failed(stored, "ONNX Runtime gives other scores than the run")
    if not np.mean(errors) <= _MAX_MEAN_ERROR_IN_8_BITS:
        raise export_failed(stored, "8 bits change its scores too much. Add --precision fp32 for an exact export")
    return {"compared": len(examples), "changed": int(changed)}


def _rows_of_run(stored: StoredModel) -> list[Example]:
    """Return held-out rows first, as a model is least sure of those, and then training rows."""
    assert stored.run is not None
    with suppress(UsageError):
        data = stored.examples() if stored.task.layout else find_data(stored.folder, stored.run)
        if data:
            rows = [row for name in ("dev", "train") for row in data.split(name, _ROWS_TO_COMPARE).examples]
            return list(dict.fromkeys(rows))[:_ROWS_TO_COMPARE]
    return []
