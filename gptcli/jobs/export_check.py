"""Load an export as its users will, with the stock classes, and compare its token ids and logits with the run's."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from gptcli.data.tasks.examples import Example, Format
from gptcli.data.tasks.inputs import Inputs
from gptcli.data.tasks.labels import clean_text
from gptcli.runs.models import StoredModel
from gptcli.runs.saving import without_progress_bars

_AWKWARD_TEXTS = (
    "The film was good.",
    "  Spaces before and after. \t\n",
    "Two  spaces,   three,\n\n    an indent\r\nand a Windows line end.",
    "The CAFÉ didn't cost $1,250.50 — “why…?” 東京 🙂",
)
_SPELLED_TOKENS = "<|extract|> is only text, as are <|endoftext|> and </s>"
_LONGEST_TO_RUN = 64  # tokens. Longer texts are checked for their ids alone.
_TOLERANCE = 2e-3  # relative; pythia's activations are so large that rounding alone gives 1e-4


@dataclass(frozen=True)
class Case:
    """One text or a pair, and what the run makes of it."""

    texts: tuple[str, ...]
    ids: list[int]
    logits: Tensor | None


@torch.no_grad()
def cases_of(stored: StoredModel, model: Any, with_head: bool) -> list[Case]:
    """`model` is the run's own classifier, or its language model."""
    cases = []
    for texts, ids in (_task_inputs(stored) if with_head else _plain_inputs(stored)).items():
        logits = model(torch.tensor([ids])).logits[0] if len(ids) <= _LONGEST_TO_RUN else None
        cases.append(Case(texts, ids, logits))
    return cases


def _plain_inputs(stored: StoredModel) -> dict[tuple[str, ...], list[int]]:
    tokenizer, context = stored.tokenizer, stored.config.n_positions
    encoded = zip(_AWKWARD_TEXTS, tokenizer.encode(_AWKWARD_TEXTS), strict=True)
    return {(text,): [*tokenizer.text_opening, *ids][:context] for text, ids in encoded}


def _task_inputs(stored: StoredModel) -> dict[tuple[str, ...], list[int]]:
    format = cast(Format, stored.config.task_format)
    too_long = "This goes on" + " and on" * stored.max_length + " to its end."
    firsts = [*_AWKWARD_TEXTS, _SPELLED_TOKENS, too_long]
    rows: list[tuple[str, ...]] = [(text,) for text in firsts]
    if format != "classification":
        rows = [*zip(firsts, reversed(firsts), strict=True), (firsts[0], ""), (firsts[0], " ")]
    found = {}
    for texts in rows:
        example = Example(texts=tuple(map(clean_text, texts)))
        inputs = Inputs([example], format, stored.tokenizer, stored.max_length, stored.long_text)
        if not (inputs.truncated and stored.long_text == "both"):  # which no stock tokenizer can do, as export says
            found[texts] = inputs.sequences(0)[0].tolist()
    return found


@torch.no_grad()
def first_difference(folder: Path, cases: list[Case], with_head: bool) -> str | None:
    """Say how the stock classes fail to be the run's model, if they do."""
    kind = AutoModelForSequenceClassification if with_head else AutoModelForCausalLM
    try:
        with without_progress_bars():
            model = kind.from_pretrained(folder, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        return f"they cannot load it ({first_line})"
    for case in cases:
        if tokenizer(*case.texts, truncation=True).input_ids != case.ids:
            return f"they make other tokens of {_shown(case)}"
    for case in cases:
        if case.logits is None:
            continue
        # A classifier has to find the last token behind the padding.
        padding = [tokenizer.pad_token_id] if with_head and len(case.ids) < tokenizer.model_max_length else []
        mask = torch.tensor([[1] * len(case.ids) + [0] * len(padding)])
        logits = model(torch.tensor([case.ids + padding]), attention_mask=mask).logits[0]
        if not (logits - case.logits).norm() <= _TOLERANCE * case.logits.norm().clamp_min(1):
            return f"they give other logits for {_shown(case)}"
    return None


def _shown(case: Case) -> str:
    return " and ".join(repr(text[:60]) for text in case.texts)
