"""Write a model as a stock Transformers folder, which loads without gptcli."""

import logging
import shutil
import tempfile
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from gptcli.errors import UsageError
from gptcli.model import GptcliConfig, GptcliForCausalLM
from gptcli.model.stock_decoder import StockDecoder
from gptcli.model.weights import stock
from gptcli.model.weights.stock import has_stock_classifier, write_decoder
from gptcli.results import ExportResult
from gptcli.runs.models import StoredModel, find_model, refuse_writing_over
from gptcli.runs.saving import export_card, generation_config, special_token_ids, without_progress_bars
from gptcli.system import hub
from gptcli.system.files import write_json

log = logging.getLogger(__name__)
_FILES = (
    "model.safetensors",
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "README.md",
)


def export(
    model: str | Path,
    out: str | Path,
    *,
    language_model: bool = False,
    push_to_hub: str | None = None,
    public: bool = False,
    overwrite: bool = False,
) -> ExportResult:
    """Write stock files: OpenAIGPT, GPT2 or the decoder's own. `language_model` leaves out any task head."""
    stored, out = find_model(model), Path(out)
    log.info(stored.describe())
    with_head = stored.config.task_format is not None and not language_model
    _check_has_stock_form(stored, with_head)
    refuse_writing_over(stored, out)
    if out.is_file() or (out / "run.json").exists():
        raise UsageError(f"{out} is a file or a run folder. Use another --out.")
    if not overwrite and (present := [name for name in _FILES if (out / name).exists()]):
        raise UsageError(f"{out} already has {present[0]}. Use another --out, or add --overwrite.")
    if (card := out / "README.md").exists() and b"made with gptcli" not in card.read_bytes():
        raise UsageError(f"{card} is not an export's, and even --overwrite keeps it. Move it, or use another --out.")

    loaded = stored.language_model(**special_token_ids(stored.tokenizer, for_task=False))
    config = stored.config if with_head else loaded.config
    head = stored.weights()["score.weight"] if with_head else None
    if with_head and stored.long_text == "both":
        log.warning("A stock tokenizer cannot keep both ends of a long text. With truncation=True, it keeps the head.")
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out, prefix=".partial") as scratch:
        folder = Path(scratch)
        architecture = _write_model(loaded, config, head, folder)
        generation_config(loaded.config).save_pretrained(folder)
        max_length = stored.max_length if with_head else config.n_positions
        stored.tokenizer.save(
            folder, max_length, for_task=with_head, trims=with_head, keeps_tail=stored.long_text == "tail"
        )
        (folder / "README.md").write_text(export_card(config, stored.run, push_to_hub or out.name), encoding="utf-8")
        shutil.copymode(folder / "config.json", folder / "model.safetensors")
        for name in _FILES:
            (folder / name).replace(out / name)
    try:
        url = hub.upload_model(out, _FILES, push_to_hub, private=not public) if push_to_hub else None
    except hub.HubError as error:
        raise UsageError(
            f"The export is in {out}, but it could not be uploaded: {error}. "
            "Check the name, and log in with `hf auth login`."
        ) from error
    return ExportResult(out=str(out), architecture=architecture, url=url)


def _write_model(model: GptcliForCausalLM, config: GptcliConfig, head: Tensor | None, folder: Path) -> str:
    if isinstance(model.transformer, StockDecoder):
        with without_progress_bars():
            return write_decoder(model.transformer, config, head, folder)
    weights = model.state_dict() | ({} if head is None else {"score.weight": head})
    save_file(stock.weights_to_stock(weights, config), folder / "model.safetensors", {"format": "pt"})
    stock_config = stock.config_to_stock(config)
    write_json(folder / "config.json", stock_config)
    return stock_config["architectures"][0]


def _check_has_stock_form(stored: StoredModel, with_head: bool) -> None:
    config = stored.config
    if config.backbone == "lstm":
        raise UsageError(
            f"{stored.name} is an LSTM, which has no stock equivalent. It loads after `import gptcli.model`."
        )
    is_regression = config.problem_type == "regression"
    is_plain = config.task_format in ("classification", "entailment") and has_stock_classifier(config)
    if with_head and (is_regression or not is_plain):
        raise UsageError(
            f"{stored.name} has a {'regression' if is_regression else config.task_format} head, which has no stock "
            "equivalent. Use `gptcli predict`, or export it without the head by adding --language-model."
        )
