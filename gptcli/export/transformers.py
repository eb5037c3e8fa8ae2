"""Export a model as one of Transformers' own classes: OpenAIGPT, GPT2, or that of the decoder it was tuned from."""

from pathlib import Path

import numpy as np
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from gptcli.errors import UsageError
from gptcli.export.folder import staging
from gptcli.export.verify import verify_transformers
from gptcli.model.weights import stock
from gptcli.runs.examples import seen_file_of_export, write_seen
from gptcli.runs.exported import EXPORT_FILE, write_export_record
from gptcli.runs.models import StoredModel
from gptcli.runs.saving import generation_config, model_card, special_token_ids, without_progress_bars
from gptcli.scoring.predictions import CENTROIDS_FILE
from gptcli.system.files import read_json, write_json, write_text
from gptcli.system.hub import OUTPUT_LAYER_FILE

FILES: tuple[str, ...] = ("model.safetensors", OUTPUT_LAYER_FILE, "config.json", "generation_config.json", "README.md")
FILES += ("tokenizer.json", "tokenizer_config.json", "tokenization_as_saved.py", CENTROIDS_FILE, EXPORT_FILE)
_TOKENIZER_SOURCE = '''from transformers import PreTrainedTokenizerFast


class TokenizerAsSaved(PreTrainedTokenizerFast):
    """Takes all of its rules from tokenizer.json. Without trust_remote_code, its base class does the same."""
'''


def check_exportable(stored: StoredModel, with_head: bool) -> None:
    if setting := stock.unsupported_setting(stored.config):
        raise UsageError(f"{stored.name} has {setting}, which Transformers lacks. `import gptcli.model` loads it.")
    if with_head and (head := stock.unsupported_head(stored.config)):
        hint = "Try --onnx, use `gptcli predict`, or add --language-model to export it without the head."
        raise UsageError(f"{stored.name} has {head}, which Transformers lacks. {hint}")
    if with_head and stored.config.blends_ngrams:
        raise UsageError(f"{stored.name} is blended with an n-gram model, which Transformers lacks. Add --onnx.")
    if with_head and stored.long_text == "both":
        cause = "keeps both ends of a long text (long_text=both), which no Transformers tokenizer can do"
        raise UsageError(f"{stored.name} {cause}. Add --onnx, or train it with long_text=head or tail.")


def write_transformers(stored: StoredModel, with_head: bool, out: Path, hub_id: str | None) -> str:
    """Write and verify the export, and return the name of its Transformers class."""
    tokenizer = stored.tokenizer
    model = stored.task_model() if with_head else stored.language_model(**special_token_ids(tokenizer, for_task=False))
    config = model.config
    max_length, long_text = (stored.max_length, stored.long_text) if with_head else (config.n_positions, None)
    with staging(out, FILES) as folder, without_progress_bars():
        architecture = stock.write_model(model, folder)
        write_text(folder / "generation_config.json", generation_config(config, stored.folder).to_json_string())
        tokenizer.save(folder, max_length, config.task_format, long_text)
        _keep_tokenizer_as_saved(folder)
        if with_head and stored.run:
            write_export_record(folder, config, stored.run)
        if with_head and (centroids := stored.centroids()) is not None:
            np.save(folder / CENTROIDS_FILE, centroids.numpy())
        source = {"base": stored.as_input()} if stored.commit else {}
        write_text(folder / "README.md", model_card(config, stored.run, location=repr(hub_id or "FOLDER"), **source))
        verify_transformers(folder, stored, model)
        if with_head and (seen := stored.seen_rows()) is not None:
            write_seen(seen, seen_file_of_export(folder))
    return architecture


def _keep_tokenizer_as_saved(folder: Path) -> None:
    """Stop AutoTokenizer from replacing the rules in tokenizer.json, as it does for some families, such as Qwen2.

    It leaves alone a folder with an `auto_map`. The module named there is read only under `trust_remote_code=True`.
    """
    if type(AutoTokenizer.from_pretrained(folder, trust_remote_code=False)) is not PreTrainedTokenizerFast:
        write_text(folder / "tokenization_as_saved.py", _TOKENIZER_SOURCE)
        path, auto_map = (
            folder / "tokenizer_config.json",
            {"AutoTokenizer": [None, "tokenization_as_saved.TokenizerAsSaved"]},
        )
        write_json(path, read_json(path) | {"auto_map": auto_map})
