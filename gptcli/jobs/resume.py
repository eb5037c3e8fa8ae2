"""Resume a run with the settings and the inputs that its folder records."""

import logging
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import Any

from gptcli.classifier.prompt import METHODS
from gptcli.errors import DifferentRun, UsageError
from gptcli.jobs.finetune import run_finetuning
from gptcli.jobs.pretrain import plan_pretraining, run_pretraining
from gptcli.results import FinetuneResult, PretrainResult
from gptcli.runs.examples import find_data
from gptcli.runs.models import StoredModel
from gptcli.runs.record import RunRecord, read_run
from gptcli.runs.start import find_start
from gptcli.settings import Execution, PretrainSettings
from gptcli.training.finetune_plan import make_plan

log = logging.getLogger(__name__)


def resume_run(folder: Path, **execution: Any) -> PretrainResult | FinetuneResult:
    record = read_run(folder)
    if record is None or record.command == "eval":
        raise UsageError(f"{folder} is not the folder of a pretraining, a fine-tuning or a study.")
    if others := [key for key in execution if key not in Execution.model_fields]:
        raise UsageError(f"A resumed run keeps its settings, so it cannot take {others[0]}.")
    # The run takes its micro-batches and threads again by itself, if the hardware is the same.
    execution = record.execution.model_dump(exclude={"micro_batch_tokens", "threads"}) | execution
    home = Path(record.started_in) if record.started_in and Path(record.started_in).is_dir() else Path.cwd()
    folder = folder if home.samefile(Path.cwd()) else folder.resolve()
    go_on = _pretraining if record.command == "pretrain" else _finetuning
    try:
        with chdir(home):  # where the model's name meant what it did
            return go_on(record, folder, execution)
    except DifferentRun as error:  # whose advice is flags that `resume` does not take
        hint = f"Restore it and resume again, or start anew with `gptcli {record.command}`."
        raise UsageError(f"{error.cause} {hint}") from error


def _pretraining(record: RunRecord, folder: Path, execution: dict[str, Any]) -> PretrainResult:
    settings = record.settings_as(PretrainSettings).model_dump() | execution
    was_given_a_tokenizer = record.fingerprints["tokenizer"] and not record.inputs.model
    plan_from = partial(plan_pretraining, record.inputs.corpus, None, folder if was_given_a_tokenizer else None)
    return run_pretraining(plan_from(_start(record, folder) if record.inputs.model else None, settings), folder)


def _finetuning(record: RunRecord, folder: Path, execution: dict[str, Any]) -> FinetuneResult:
    if record.result:  # a finished run needs neither its data nor its base model
        log.info(f"The run in {folder} is already finished.")
        return FinetuneResult.model_validate(record.result | {"out": str(folder)})
    try:
        data = find_data(folder, record)
    except UsageError as error:
        raise UsageError(f"{str(error).partition('. ')[0].rstrip('.')}. Restore the data, and resume again.") from error
    settings = record.finetune_settings()
    plan = make_plan(data, _start(record, folder), METHODS[settings.method], settings.model_dump() | execution)
    return run_finetuning(plan, folder)


def _start(record: RunRecord, folder: Path) -> StoredModel:
    return find_start(str(record.inputs.model), folder, False, None, lambda start: record)
