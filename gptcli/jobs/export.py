"""Write a model as a stock Transformers folder, which loads without gptcli."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from transformers import AutoTokenizer, TokenizersBackend

from gptcli.errors import RunError, UsageError
from gptcli.jobs.export_check import Case, cases_of, first_difference
from gptcli.model.weights import stock
from gptcli.results import ExportResult
from gptcli.runs.models import StoredModel, find_model, refuse_writing_over
from gptcli.runs.saving import export_card, generation_config, save_tokenizer, special_token_ids, without_progress_bars
from gptcli.system import hub
from gptcli.system.files import naming_failed_writes, read_json, scratch_folder, seal_files, write_json, write_text
from gptcli.system.windows import rename

log = logging.getLogger(__name__)
_TOKENIZER_MODULE = "tokenization_as_saved"
_TOKENIZER_SOURCE = '''from transformers import TokenizersBackend


class TokenizerAsSaved(TokenizersBackend):
    """Takes all of its rules from tokenizer.json. Without trust_remote_code, TokenizersBackend does the same."""
'''
_FILES = (
    "model.safetensors",
    hub.OUTPUT_LAYER_FILE,
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    f"{_TOKENIZER_MODULE}.py",
    "README.md",
)
# Transformers would read these along with the export, which would then not be the model that was checked.
_FILES_IN_THE_WAY = ("adapter_config.json", "added_tokens.json", "chat_template.jinja", "special_tokens_map.json")


def export(
    model: str | Path,
    out: str | Path,
    *,
    language_model: bool = False,
    push_to_hub: str | None = None,
    public: bool = False,
    overwrite: bool = False,
) -> ExportResult:
    """Write stock files: OpenAIGPT, GPT2 or the decoder's own. `language_model` leaves out any task head.

    The files are kept only if the stock classes get the same token ids and logits from them as gptcli does.
    """
    stored, out = find_model(model), Path(out)
    log.info(stored.describe())
    with_head = stored.config.task_format is not None and not language_model
    _check_has_stock_form(stored, with_head)
    refuse_writing_over(stored, out)
    _check_may_write(out, overwrite)
    if with_head and stored.long_text == "both":
        log.warning("A stock tokenizer cannot keep both ends of a long text. With truncation=True, it keeps the head.")

    with _scratch_in(out) as folder:
        architecture, cases = _write_files(stored, with_head, folder, push_to_hub or out.name)
        if difference := first_difference(folder, cases, with_head):
            raise RunError(
                f"Nothing was exported, because the stock classes would not be {stored.name}: {difference}. "
                "The model itself is unharmed, and gptcli's own commands and `gptcli.api` can use it."
            )
        for name in _FILES:
            if (folder / name).exists():
                rename(folder / name, out / name)
            else:
                (out / name).unlink(missing_ok=True)  # an earlier export's
    try:
        url = hub.upload_model(out, _FILES, push_to_hub, private=not public) if push_to_hub else None
    except hub.HubError as error:
        raise UsageError(f"The export is in {out}, but it could not be uploaded: {error}.") from error
    return ExportResult(out=str(out), architecture=architecture, url=url)


@contextmanager
def _scratch_in(out: Path) -> Iterator[Path]:
    """Yield a folder to write in. Whatever happens, it goes, and so do new folders around it that stayed empty."""
    new_folders = [folder for folder in (out, *out.parents) if not folder.exists()]
    try:
        with scratch_folder(out / ".partial-export") as scratch:
            yield scratch
    finally:
        for folder in new_folders:
            with suppress(OSError):
                folder.rmdir()


def _write_files(stored: StoredModel, with_head: bool, folder: Path, name: str) -> tuple[str, list[Case]]:
    """Return the name of the stock class, and the cases to check it on. The model is freed before that is loaded."""
    tokenizer = stored.tokenizer
    model = stored.task_model() if with_head else stored.language_model(**special_token_ids(tokenizer, for_task=False))
    config, cases = model.config, cases_of(stored, model, with_head)
    with naming_failed_writes(folder.parent, "or use another --out", unnamed="model.safetensors"):
        with without_progress_bars():
            architecture = stock.write_model(model, with_head, folder)
        write_text(folder / "generation_config.json", generation_config(config, stored.folder).to_json_string())
        if with_head:
            keeps_tail = stored.long_text == "tail"
            save_tokenizer(tokenizer, config, folder, stored.max_length, trims=True, keeps_tail=keeps_tail)
            _keep_tokenizer_as_saved(folder)
        else:
            save_tokenizer(tokenizer, config, folder, config.n_positions)
        write_text(folder / "README.md", export_card(config, stored.run, stored.name, name))
        seal_files(folder)
    return architecture, cases


def _keep_tokenizer_as_saved(folder: Path) -> None:
    """For some families, such as Qwen2, AutoTokenizer ignores the class that is named and makes its own normalizer.

    It leaves alone a folder with an `auto_map`. The module named there is read only under `trust_remote_code=True`.
    """
    if type(AutoTokenizer.from_pretrained(folder, trust_remote_code=False)) is TokenizersBackend:
        return
    write_text(folder / f"{_TOKENIZER_MODULE}.py", _TOKENIZER_SOURCE)
    auto_map = {"AutoTokenizer": [None, f"{_TOKENIZER_MODULE}.TokenizerAsSaved"]}
    write_json(folder / "tokenizer_config.json", read_json(folder / "tokenizer_config.json") | {"auto_map": auto_map})


def _check_may_write(out: Path, overwrite: bool) -> None:
    if out.is_file() or (out / "run.json").exists():
        raise UsageError(f"{out} is a file or a run folder. Use another --out.")
    for path in (out / name for name in _FILES_IN_THE_WAY):
        if path.exists():
            raise UsageError(f"{path} is another model's, and would change the export. Move it, or use another --out.")
    if (card := out / "README.md").exists() and b"made with gptcli" not in card.read_bytes():
        raise UsageError(f"{card} is not an export's, and even --overwrite keeps it. Move it, or use another --out.")
    if not overwrite and (present := [name for name in _FILES if (out / name).exists()]):
        raise UsageError(f"{out} already has {present[0]}. Use another --out, or add --overwrite.")


def _check_has_stock_form(stored: StoredModel, with_head: bool) -> None:
    if setting := stock.setting_without_stock_form(stored.config):
        raise UsageError(
            f"{stored.name} has {setting}, which has no stock equivalent. It loads after `import gptcli.model`."
        )
    if with_head and (head := stock.head_without_stock_form(stored.config)):
        raise UsageError(
            f"{stored.name} has {head}, which has no stock equivalent. "
            "Use `gptcli predict`, or export it without the head by adding --language-model."
        )
