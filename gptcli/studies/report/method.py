"""The report's last part: what was run, how, and on what."""

from gptcli.model import GptcliConfig
from gptcli.settings import FinetuneSettings
from gptcli.studies.estimate import as_time
from gptcli.studies.plan import Cell, Plan
from gptcli.studies.starts import StartingModel

_PAPER = "The paper's model has 12 layers of width 768, and was pretrained on BooksCorpus for 100 epochs."
_ON_TASKS = (
    "Scores other than RMSE are × 100, with their 95% interval over the scored examples and any fine-tuning "
    "seeds, and ± the standard deviation over those seeds. Each model is pretrained once. A column names its "
    "metric, its split and the examples scored; the paper's are single runs on test sets."
)
_ON_HELD_OUT_TEXT = (
    "Without tasks, each seed is a pretraining of its own. Bits per byte are the loss on held-out text, in bits, over "
    "the size of that text. They come with their 95% interval over the text and the seeds, and ± the standard "
    "deviation over the seeds."
)


def method_of(plan: Plan) -> list[str]:
    models, cells = plan.models(), plan.cells()
    described = dict.fromkeys(
        _describe(model.start, bool(cells)) for model in models if not model.start.why_unavailable
    )
    method = [f"Model: {model}." for model in described] + [_PAPER]
    pretrainings = [model.start.pretraining for model in models if model.start.pretraining]
    corpora = dict.fromkeys((tuple(work.plan.sources), work.plan.corpus.size_bytes) for work in pretrainings)
    for sources, size in corpora:
        method.append(f"Corpus: {', '.join(sources) or 'the built-in text'}, {size:,} bytes.")
    if changes := _changes_to_finetuning(plan, [cell for cell in cells if not cell.study.zero_shot]):
        method.append(f"Fine-tuning differs from the paper's in: {', '.join(changes)}.")
    if cells:
        method.append(_ON_TASKS)
    if any(model.is_scored for model in models):
        method.append(_ON_HELD_OUT_TEXT)

    works = sorted(plan.works(), key=lambda work: work.folder)
    if runs := [run for work in works if (run := work.finished_run())]:
        machines = dict.fromkeys(f"{run.hardware.get('name')} in {run.hardware.get('precision')}" for run in runs)
        versions = dict.fromkeys(f"gptcli {r.versions.get('gptcli')} and torch {r.versions.get('torch')}" for r in runs)
        method.append(f"Run on {'; '.join(machines)}, with {'; '.join(versions)}.")
        if seconds := sum(run.training_seconds or 0 for run in runs):
            method.append(f"Training took {as_time(seconds)} in all, without set-up and scoring.")
    return method


def _changes_to_finetuning(plan: Plan, cells: list[Cell]) -> list[str]:
    """The scale and the flags say which settings to name. A study or a variant may have given them other values."""
    changes = []
    for key in plan.sources.scale.settings | plan.overrides:
        values = dict.fromkeys(str(cell.overrides[key]) for cell in cells if key in cell.overrides)
        if values and key in FinetuneSettings.model_fields:
            changes.append(f"{key}={' or '.join(values)}")
    return changes


def kind_of(config: GptcliConfig) -> str:
    return f"Transformer of {config.shape_in_words}" if config.backbone == "transformer" else config.shape_in_words


def _describe(start: StartingModel, is_fine_tuned: bool) -> str:
    config, source = start.config, start.pretraining
    tokens = (source.result() or {}).get("tokens") if source else config.pretraining_tokens
    rate = source.plan.settings.finetune_lr if source else config.finetune_lr
    parts = [kind_of(config), f"context {config.n_positions}"]
    if tokens:
        parts.append(f"pretrained on {tokens:,} tokens")
    if rate and is_fine_tuned:
        parts.append(f"default fine-tuning rate {rate:g}")
    return (f"{start.given.name}, a " if start.given else "") + ", ".join(parts)
