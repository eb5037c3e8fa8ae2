"""Score a language model as it is, with no fine-tuning: on a text, or on the paper's zero-shot rules."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gptcli.data.corpus.sources import find_corpus
from gptcli.data.corpus.token_cache import tokenise
from gptcli.data.tasks.recipe import find_task
from gptcli.data.tasks.splits import Split, TaskData
from gptcli.errors import RunError, UsageError
from gptcli.jobs.arguments import check_max_examples, folders_beside, validate_keywords
from gptcli.records import as_list, builtin_recipes
from gptcli.results import TextScore, ZeroShotResult
from gptcli.runs.models import find_model
from gptcli.scoring.likelihood import mean_loss, perplexity, window_losses
from gptcli.scoring.zero_shot import ZeroShotScorer
from gptcli.settings import Reading
from gptcli.system.hardware import Hardware

log = logging.getLogger(__name__)

_LONGEST_DEFAULT_CONTEXT = 8192


def evaluate_text(
    model: str | Path,
    text: str | Path | Sequence[str | Path],
    *,
    context: int | None = None,
    stride: int | None = None,
    unwrap: bool = False,
    text_column: str | None = None,
    device: str = "auto",
    precision: str = "auto",
    **reading: Any,
) -> TextScore:
    """Score every token of a text after the first, once. `stride` defaults to the context: windows do not overlap."""
    hardware = Hardware(device, precision)
    how = validate_keywords(Reading, reading, evaluate_text)
    corpus = hardware.on_main(lambda: find_corpus(as_list(text), text_column=text_column, unwrap=unwrap, reading=how))
    stored = find_model(model)
    log.info(stored.describe())
    longest = stored.config.n_positions
    context = min(longest, _LONGEST_DEFAULT_CONTEXT) if context is None else context
    stride = context if stride is None else stride
    if not 1 <= context <= longest:
        raise UsageError(f"--context must be from 1 to {longest}, the model's own.")
    if not 1 <= stride <= context:
        raise UsageError(f"--stride must be from 1 to the context, {context}, or some tokens would go unscored.")
    if not unwrap and corpus.looks_wrapped():
        log.warning(
            "The text is hard-wrapped, and is scored as it is. To join its lines as pretrain does, add --unwrap."
        )
    tokens = tokenise(corpus, stored.tokenizer)
    texts, opening = tokens.cut_before(stored.tokenizer.start_of_text_id), stored.tokenizer.text_opening
    if len(tokens.ids) < 2:
        raise UsageError("The text has a single token, which leaves nothing to predict.")
    language_model = hardware.place(stored.language_model())
    loss, count = mean_loss(window_losses(language_model, texts, context, stride, hardware, "Scoring", opening))
    if not math.isfinite(loss):
        raise RunError("The model's loss is not finite. Try --precision fp32.")
    unscored = "" if opening else stored.tokenizer.decode(tokens.ids[:1].tolist())
    scored_bytes = max(tokens.text_bytes - len(unscored.encode()), 1)
    metrics = {"loss": loss, "perplexity": perplexity(loss), "bits_per_byte": loss * count / math.log(2) / scored_bytes}
    return TextScore(tokens=count, context=context, stride=stride, metrics=metrics)


def evaluate_zero_shot(
    model: str | Path,
    *,
    task: str | Path | Sequence[str | Path] = (),
    tasks: Sequence[str | Path] = (),
    data: str | Path | None = None,
    split: str | None = None,
    max_examples: int | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> ZeroShotResult:
    """Apply the zero-shot rule of each task, by default the paper's four, on the split that studies report.

    `task` is the flag, whose names may be joined by commas, and `tasks` is a list.
    """
    check_max_examples(max_examples)
    hardware = Hardware(device, precision)
    names = [*(task.split(",") if isinstance(task, str) else as_list(task)), *as_list(tasks)]
    names = names or [name for name in builtin_recipes("task") if (rule := find_task(name).zero_shot) and rule.ceiling]
    recipes = list(map(find_task, names))
    work = hardware.on_main(
        lambda: [
            zero_shot_splits(TaskData.locate(recipe, data, folders_beside(name)), split, max_examples)
            for name, recipe in zip(names, recipes, strict=True)
        ]
    )
    stored = find_model(model)
    log.info(stored.describe())
    scorer = ZeroShotScorer(hardware.place(stored.language_model()), stored.tokenizer, hardware)
    scores = [scorer.score(recipe, *splits) for recipe, splits in zip(recipes, work, strict=True)]
    if len(scores) == 1:
        return ZeroShotResult(**scores[0].model_dump(include={"task", "split", "examples", "metrics"}), tasks=scores)
    metrics = {f"{name}_{score.task}": value for score in scores for name, value in score.metrics.items()}
    return ZeroShotResult(
        task=None, split=None, examples=sum(s.examples for s in scores), metrics=metrics, tasks=scores
    )


def zero_shot_splits(data: TaskData, split: str | None, max_examples: int | None) -> tuple[Split, Split | None]:
    """Return the split to score, and the one that sets the threshold if the rule has one."""
    task = data.task
    if task.zero_shot is None:
        known = [name for name in builtin_recipes("task") if find_task(name).zero_shot]
        raise UsageError(f"{task.display_name} has no zero-shot rule. These have: {', '.join(known)}.")
    scored = data.split(split or task.report_split, max_examples)
    if not scored.is_labelled:
        raise UsageError(
            f"The {scored.name} split of {task.display_name} has no labels. Use --split {task.report_split}."
        )
    if task.zero_shot.rule != "threshold":
        return scored, None
    if scored.name == "train":
        raise UsageError(f"The threshold of {task.display_name} is set on train, so train cannot be the scored split.")
    return scored, data.split("train", max_examples)
