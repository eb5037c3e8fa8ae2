"""Show what a model does with one text: each token's loss, the attention weights, and the reasons for a prediction."""

import json
import logging
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gptcli.classifier.explain import MAX_CANDIDATES, nearest_examples, word_effects
from gptcli.data.tasks.examples import Example, FileFlags, Schema
from gptcli.data.tasks.inputs import Inputs
from gptcli.data.tasks.rows import read_examples, spell_label
from gptcli.data.tokenizer.tokenizer import Tokenizer, well_formed
from gptcli.data.user.new_files import match_columns
from gptcli.data.user.predict_input import open_rows
from gptcli.errors import RunError, UsageError
from gptcli.model import GptcliModel
from gptcli.records import as_list, validate_keywords
from gptcli.results import InspectResult
from gptcli.runs.models import StoredModel, find_model
from gptcli.system.files import write_text
from gptcli.system.hardware import Hardware
from gptcli.system.outputs import check_output
from gptcli.system.templates import render

log = logging.getLogger(__name__)

MAX_TOKENS = 256  # the attention weights grow with the square of this
_CANDIDATES = 5
_PARTIAL = "\N{REPLACEMENT CHARACTER}"  # what a tokenizer decodes the first bytes of a character to


def inspect(
    model: str | Path,
    text: str | Sequence[str] | None = None,
    *,
    file: str | Path | None = None,
    row: int = 1,
    out: str | Path | None = None,
    overwrite: bool = False,
    device: str = "auto",
    precision: str = "auto",
    **reading: Any,
) -> InspectResult:
    """Inspect a text, a pair of texts, or one row of a `file`. With `out`, also write the result as an HTML page."""
    flags, texts = validate_keywords(FileFlags, reading, inspect), list(map(well_formed, as_list(text)))
    if bool(texts) == bool(file) or not all(map(str.strip, texts)):
        raise UsageError("Give either a text that is not blank, or --file.")
    if row < 1 or (row > 1 and not file):
        raise UsageError("--row chooses a row of --file, counting from 1.")
    if out is not None:
        check_output(Path(out), "--out", [".html", ".htm"], [Path(file)] if file else [], overwrite)
    hardware, stored = Hardware(device, precision).alone(), find_model(model)
    log.info(stored.describe())
    if stored.run and stored.run.task:
        fields = _inspect_fine_tuned(stored, *_read_example(stored, texts, file, row, flags), hardware)
    elif len(texts) == 1:
        ids = [*stored.tokenizer.text_opening, *stored.tokenizer.encode(texts)[0]]
        _check_length(len(ids), stored.config.n_positions)
        fields = _run_backbone(hardware.place(stored.language_model()).transformer, stored.tokenizer, ids, [])
    else:
        raise UsageError(f"{model} is a language model, so it takes one text. Put the whole text in quotes.")
    result = InspectResult(model=str(model), out=out and str(out), **fields)
    if out is not None:
        Path(out).parent.mkdir(parents=True, exist_ok=True)
        write_text(Path(out), _render_page(result))
    return result


def _read_example(
    stored: StoredModel, texts: list[str], file: str | Path | None, row: int, flags: FileFlags
) -> tuple[Example, Schema]:
    """Read the texts, or the row of the file, exactly as `predict` does."""
    if texts and stored.task.format == "multiple-choice":
        raise UsageError("This model chooses among answers. Give it a table with --file, and choose a row with --row.")
    if texts and len(texts) != (count := 1 if stored.task.format == "classification" else 2):
        raise UsageError(f"This model reads {count} text(s), and was given {len(texts)}. Put each text in quotes.")
    with open_rows(stored.task, Path(file) if file else None, texts or None, flags) as (table, flags):
        table, schema = match_columns(stored.task, table, flags)
        examples = [example for _, example in islice(read_examples(table, schema, labelled=False), row)]
    if len(examples) < row or not any([*examples[-1].texts, *examples[-1].choices]):
        raise UsageError(f"{file} has no text in row {row:,}. Rows count from 1, below the header.")
    return examples[-1], schema


def _check_length(tokens: int, context: int) -> None:
    if not 0 < tokens <= (limit := min(context, MAX_TOKENS)):
        whose = "inspect shows" if limit == MAX_TOKENS else "this model reads"
        raise UsageError(f"The model's input has {tokens:,} tokens, and {whose} from 1 to {limit}. Shorten the text.")


def _inspect_fine_tuned(stored: StoredModel, example: Example, schema: Schema, hardware: Hardware) -> dict[str, Any]:
    tokenizer = stored.tokenizer
    sequences = [ids.tolist() for ids in Inputs([example], schema.format, tokenizer, 2**31).sequences(0)]  # never cut
    _check_length(max(map(len, sequences)), stored.max_length)
    predictor, notes = stored.predictor(hardware), []
    (prediction,) = predictor([example]).answers
    if stored.lacks_top_layers:
        notes.append("There are no token losses: this run lacks its base model's top layers, which predict tokens.")
    shown = sequences[int(prediction.value) if example.choices else 0]  # type: ignore[arg-type]
    fields = _run_backbone(predictor.model.transformer, tokenizer, shown, notes, has_losses=not notes)
    rows = stored.examples()
    train = rows.split("train", stored.run.finetune_settings().train_cap).examples if rows and stored.run else []
    if not train:
        notes.append("There are no nearest training rows: only a run on your own file, from 0.4 on, stores its rows.")
    elif len(train) > MAX_CANDIDATES:
        notes.append(f"The nearest rows are the nearest of the {MAX_CANDIDATES} that are spelt most like this text.")
    names = schema.labels or example.choices
    return fields | {
        "inputs": list(map(tokenizer.decode, sequences)),
        "prediction": spell_label(schema, example, prediction.value),
        "confidence": prediction.confidence,
        "classes": [{"text": name, "probability": p} for name, p in zip(names, prediction.probabilities, strict=True)],
        "words": word_effects(example, prediction, predictor),
        "neighbours": nearest_examples(example, train, schema, predictor) if train else [],
    }


@torch.no_grad()
def _run_backbone(
    backbone: GptcliModel, tokenizer: Tokenizer, ids: list[int], notes: list[str], has_losses: bool = True
) -> dict[str, Any]:
    """Return the tokens and the attention weights of one plain forward pass, which is always in fp32."""
    output = backbone.eval()(torch.tensor([ids], device=backbone.device), output_attentions=backbone.kind != "lstm")
    if not output.last_hidden_state.isfinite().all():
        raise RunError("The model's outputs are not finite. Its training may have diverged: try a lower --lr.")
    log_probs = backbone.logits(output.last_hidden_state[0]).log_softmax(dim=-1).cpu()  # (tokens, vocabulary)
    likeliest = log_probs[:, : tokenizer.size].topk(_CANDIDATES if has_losses else 0).indices.tolist()
    tokens, known = [], ""
    for position, token in enumerate(ids):
        # A token is spelt as what it adds to the text. One that ends inside a character leaves that to a later one.
        decoded = tokenizer.decode(ids[: position + 1])
        complete = decoded if position == len(ids) - 1 or not decoded.endswith(_PARTIAL) else known
        spelling, known = complete[len(known) :], complete
        candidates = [
            {"text": tokenizer.decode([*ids[: position + 1], candidate])[len(known) :], "id": candidate}
            | {"probability": float(log_probs[position, candidate].exp())}
            for candidate in likeliest[position]
        ]
        is_predicted = has_losses and position > 0 and token not in tokenizer.task_ids
        loss = -float(log_probs[position - 1, token]) if is_predicted else None
        tokens.append({"text": spelling, "id": token, "loss": loss, "next": candidates})
    attention = [layer[0].cpu().double().round(decimals=6).tolist() for layer in output.attentions or ()]
    if not attention:
        notes.append("There is no attention view: a recurrent model, such as an LSTM, carries a state in its place.")
    return {"tokens": tokens, "attention": attention or None, "notes": notes}


def _render_page(result: InspectResult) -> str:
    """Keep the page small: it holds only the causal half of each head's weights, in whole thousandths."""
    layers = ((np.array(layer) * 1000).round().astype(int) for layer in result.attention or ())
    weights = [[[row[: query + 1].tolist() for query, row in enumerate(head)] for head in layer] for layer in layers]
    data = result.model_dump(mode="json", exclude={"attention"})
    return render("inspect.html", result=result, data=data, weights=json.dumps(weights, separators=(",", ":")))
