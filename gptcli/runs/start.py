"""The model that a run starts from: finding it again when the run resumes, and keeping `--out` from replacing it."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from gptcli.data.tokenizer import Tokenizer
from gptcli.errors import UsageError
from gptcli.runs.checkpoints import Unfinished
from gptcli.runs.folder import RunFolder, differences
from gptcli.runs.models import KEPT_START, StoredModel, find_as_it_was, find_model, has_config
from gptcli.runs.record import Identity, read_run
from gptcli.system import hub


def find_start(
    name: str | Path,
    out: Path,
    overwrite: bool,
    to_train_on: torch.device | None,
    identity_with: Callable[[StoredModel], Identity],
) -> StoredModel:
    """A run goes on from the model that it began with, even if that has trained on since, or moved on in the Hub."""
    earlier, kept = read_run(out), out / KEPT_START
    if earlier is None or (overwrite and earlier.status == "finished"):
        return find_model(name, to_train_on)
    inputs = earlier.inputs
    if Path(name).resolve() != Path(inputs.model or "").resolve():
        return find_model(name, to_train_on)
    if inputs.model_step is not None and has_config(kept):
        model = find_model(kept)
        weights = Unfinished(inputs.model_step, 0, model.weight_files()[0].read_bytes())
        model = replace(model, name=str(name), unfinished=weights)
    elif hub.could_be_hub_model(str(name)):
        model = find_as_it_was(str(name), inputs.model_commit, earlier.fingerprints.get("starting model"), to_train_on)
    else:
        return find_model(name, to_train_on)
    starts_anew = overwrite and differences(earlier, identity_with(model))
    return find_model(name, to_train_on) if starts_anew else model


def tokenizer_for_run(tokenizer: Tokenizer, run: RunFolder) -> Tokenizer:
    """A run goes on with the inputs that it began with, and one that version 0.2 began has no start-of-text token."""
    is_resumed = run.record.tokenizer_fingerprint is not None and (run.path / "tokenizer.json").exists()
    if is_resumed and tokenizer.text_opening and not Tokenizer.load(run.path, str(run.path)).text_opening:
        return tokenizer.without_start_of_text()
    return tokenizer


def refuse_writing_over(model: StoredModel, out: Path) -> None:
    """Refuse an `out` that holds the model, or any model that it needs."""
    if not out.is_dir():
        return
    own_copy = out / KEPT_START if model.unfinished and model.folder == out / KEPT_START else None
    for needed in model.with_bases():
        if own_copy and needed.folder.is_relative_to(own_copy):
            continue  # the run is being resumed, which keeps that
        files = [needed.folder / "config.json", *([] if needed.unfinished else needed.weight_files())]
        if any(_is_replaced_with(out, file.resolve()) or _is_replaced_with(out, file) for file in files):
            what = "the model itself" if needed is model else f"a model that {model.name} is a LoRA on"
            raise UsageError(f"--out {out} is where {what} lies, and even --overwrite keeps it. Use another --out.")


def _is_replaced_with(out: Path, file: Path) -> bool:
    """`samefile` sees through links, and through other spellings on a disk that ignores case."""
    folder, checkpoints = file.parent.resolve(), out / "checkpoints"
    return folder.samefile(out) or (checkpoints.is_dir() and any(map(checkpoints.samefile, folder.parents)))
