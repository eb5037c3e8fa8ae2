"""The report's last part: what was run, how, and on what."""

from gptcli.jobs.pretrain import PretrainPlan
from gptcli.settings import FinetuneSettings
from gptcli.studies.cell import Cell
from gptcli.studies.estimate import format_duration
from gptcli.studies.expand import Experiment

_PAPER = "The paper's model has 12 layers of width 768, and was pretrained on BooksCorpus for 100 epochs."
_ON_TASKS = (
    "Scores other than RMSE are multiplied by 100. Under each is its 95% interval, which covers the choice of scored "
    "examples and of any fine-tuning seeds, and after ± the standard deviation over those seeds. Each model is "
    "pretrained once. A column names its metric, its split and the number of examples scored. The paper's scores are "
    "from single runs on test sets."
)
_ON_HELD_OUT_TEXT = (
    "In a study without tasks, each seed is a separate pretraining. The score is the loss on held-out text in bits per "
    "byte, which can be compared between tokenizers. Under each is its 95% interval, which covers the choice of text "
    "and of seeds, and after ± the standard deviation over the seeds."
)


def method_of(experiment: Experiment) -> list[str]:
    models, cells = experiment.models, experiment.task_cells()
    method = [f"Model: {_describe(model)}." for model in models if not model.unavailable] + [_PAPER]
    for plan in (model.plan for model in models if isinstance(model.plan, PretrainPlan)):
        method.append(f"Corpus: {', '.join(plan.sources) or 'the built-in text'}, {plan.corpus.size_bytes:,} bytes.")
    changes = []  # the scale and the flags say which settings to name, but a variant may have given them other values
    for key in experiment.scale.settings | experiment.finetuning_settings:
        values = dict.fromkeys(str(c.arguments[key]) for c in cells if c.job == "finetune" and key in c.arguments)
        changes += [f"{key}={' or '.join(values)}"] if values and key in FinetuneSettings.model_fields else []
    if changes:
        method.append(f"Fine-tuning differs from the defaults in: {', '.join(changes)}.")
    method += [_ON_TASKS if study.tasks else _ON_HELD_OUT_TEXT for study in experiment.studies]
    if runs := [cell.record for cell in experiment.runs() if cell.record]:
        machines = sorted({f"{run.hardware.get('name')} in {run.hardware.get('precision')}" for run in runs})
        versions = sorted({f"gptcli {r.versions.get('gptcli')} and torch {r.versions.get('torch')}" for r in runs})
        method.append(f"Run on {'; '.join(machines)}, with {'; '.join(versions)}.")
        if seconds := sum(run.training_seconds or 0 for run in runs):
            method.append(f"Training took {format_duration(seconds)} in all, not counting set-up and scoring.")
    return list(dict.fromkeys(method))


def _describe(cell: Cell) -> str:
    config, result = cell.model.config, cell.pretraining_result
    rate = cell.plan.settings.finetune_lr if isinstance(cell.plan, PretrainPlan) else config.finetune_lr
    kind = "Transformer of " if config.backbone == "transformer" else ""
    parts = [kind + config.shape_summary, f"context {config.n_positions}"]
    if tokens := result.tokens if cell.job and result else config.pretraining_tokens:
        parts.append(f"pretrained on {tokens:,} tokens")
    if rate and cell.study.tasks:
        parts.append(f"default fine-tuning learning rate {rate:g}")
    return ("" if cell.job else f"{cell.model.name}, ") + ", ".join(parts)
