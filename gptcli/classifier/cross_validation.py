"""K-fold cross-validation: each row is scored by a run that was trained on the other folds."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from gptcli.classifier.baseline import BagOfWords
from gptcli.data.tasks.examples import Label
from gptcli.data.tasks.splits import Split, TaskData
from gptcli.results import FinetuneResult
from gptcli.scoring.predictions import Prediction, Predictions, read_scored_predictions
from gptcli.system import progress
from gptcli.training.finetune_plan import FinetunePlan

log = logging.getLogger(__name__)


def out_of_fold(
    plan: FinetunePlan, folder: Path, finetune: Callable[[FinetunePlan, Path], FinetuneResult]
) -> tuple[Predictions, list[Label]]:
    """Return the out-of-fold predictions of the model and of the baseline. Each fold is a run that can be resumed."""
    scored, count = plan.scored[0].examples, plan.settings.folds or 0
    settings = plan.settings.model_copy(update={"folds": None, "also_score": []})
    execution = plan.execution.model_copy(update={"save_weights": False, "tracker": []})
    common = replace(plan, settings=settings, execution=execution, data=TaskData(plan.task, {}), fold_of=[], seen={})
    answers: dict[int, Prediction] = {}
    baseline: dict[int, Label] = {}
    truncated = 0
    for fold in range(count):
        log.info(f"Fold {fold + 1} of {count}.")
        rows = [row for row in range(len(scored)) if plan.fold_of[row] == fold]
        held_out = {id(scored[row]) for row in rows}
        others = [example for example in plan.train.examples if id(example) not in held_out]
        train, dev = Split("train", others, len(others)), Split("dev", [scored[row] for row in rows], len(rows))
        out = folder / "folds" / str(fold + 1)
        with progress.quietly(shows_progress=True):
            truncated += finetune(replace(common, train=train, scored=[dev]), out).truncated
        answers |= dict(zip(rows, read_scored_predictions(out / "scores-dev.jsonl", dev), strict=True))
        baseline |= dict(zip(rows, BagOfWords(plan.task, others).predict(dev.examples), strict=True))
    in_order = range(len(scored))
    return Predictions([answers[row] for row in in_order], truncated), [baseline[row] for row in in_order]
