"""The jobs as functions. With the result types, these and `gptcli.model` are the whole public interface."""

from pathlib import Path
from typing import Any

from gptcli.errors import RunError, UsageError
from gptcli.jobs.check import check
from gptcli.jobs.compare import compare
from gptcli.jobs.evaluate import evaluate, evaluate_text, evaluate_zero_shot
from gptcli.jobs.export import export
from gptcli.jobs.finetune import finetune
from gptcli.jobs.generate import generate
from gptcli.jobs.inspect import inspect
from gptcli.jobs.predict import LoadedModel, load, predict
from gptcli.jobs.pretrain import pretrain
from gptcli.jobs.resume import resume_run
from gptcli.jobs.review import review
from gptcli.results import AblateResult, FinetuneResult, PretrainResult
from gptcli.studies.run import ablate, resume_study

__all__ = [
    "LoadedModel",
    "RunError",
    "UsageError",
    "ablate",
    "check",
    "compare",
    "evaluate",
    "evaluate_text",
    "evaluate_zero_shot",
    "export",
    "finetune",
    "generate",
    "inspect",
    "load",
    "predict",
    "pretrain",
    "resume",
    "review",
]


def resume(run: str | Path, **execution: Any) -> PretrainResult | FinetuneResult | AblateResult:
    """Go on with a stopped run or study. `execution` may change how it is carried out, such as the `device`."""
    if Path(run, "study.json").exists():
        return resume_study(Path(run), **execution)[0]
    return resume_run(Path(run), **execution)
