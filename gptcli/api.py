"""The jobs as functions. With the result types, these and `gptcli.model` are the whole public interface."""

from gptcli.errors import RunError, UsageError
from gptcli.jobs.check import check
from gptcli.jobs.compare import compare
from gptcli.jobs.evaluate import evaluate
from gptcli.jobs.evaluate_language_model import evaluate_text, evaluate_zero_shot
from gptcli.jobs.export import export
from gptcli.jobs.finetune import finetune
from gptcli.jobs.generate import generate
from gptcli.jobs.predict import LoadedModel, load, predict
from gptcli.jobs.pretrain import pretrain
from gptcli.studies.ablate import ablate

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
    "load",
    "predict",
    "pretrain",
]
