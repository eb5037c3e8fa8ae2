"""Zero-shot evaluation: the paper's four rules for doing a task without fine-tuning (its section 5)."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gptcli.data.tasks.examples import Example
from gptcli.data.tasks.recipe import Task, ZeroShot, find_task
from gptcli.data.tasks.splits import Split, TaskData
from gptcli.data.tokenizer import Tokenizer
from gptcli.errors import UsageError
from gptcli.model import GptcliForCausalLM
from gptcli.records import builtin_recipes
from gptcli.results import Score
from gptcli.scoring.likelihood import Span, span_log_probs
from gptcli.scoring.scores import score_predictions
from gptcli.system.hardware import Hardware

Option = tuple[str, str]  # a context, and the continuation that is scored


@dataclass(frozen=True)
class ZeroShotScorer:
    model: GptcliForCausalLM
    tokenizer: Tokenizer
    hardware: Hardware

    def score(self, task: Task, split: Split, train: Split | None) -> Score:
        """Score a split by the task's zero-shot rule. `train` sets the threshold, for the rule that has one."""
        assert task.zero_shot is not None
        scores, truncated = self.option_scores(task.zero_shot, split.examples, f"Scoring {task.display_name}")
        if task.zero_shot.rule == "threshold":
            assert train is not None
            known, _ = self.option_scores(task.zero_shot, train.examples, f"Setting {task.display_name}'s threshold")
            threshold = best_threshold(np.ravel(known), np.array([example.label for example in train.examples]))
            predictions = [int(score > threshold) for (score,) in scores]
        else:
            predictions = [int(np.argmax(options)) for options in scores]
        result = score_predictions(task, split, predictions, truncated)
        guessing = float(np.mean([1 / len(example.choices or task.labels) for example in split.examples]))
        chance = {name: 0.0 if name.startswith("matthews") else guessing for name in result.metrics if "f1" not in name}
        return result.model_copy(update={"baseline": chance, "paper": {}})

    def option_scores(
        self, rule: ZeroShot, examples: Sequence[Example], title: str | None
    ) -> tuple[list[list[float]], int]:
        """Return the log-probability of each option of each example, and how many examples had to be cut."""
        options = [options_of(rule, example) for example in examples]
        texts = list(dict.fromkeys(text for pairs in options for pair in pairs for text in pair))
        ids = dict(zip(texts, self.tokenizer.encode(texts), strict=True))
        groups: dict[object, list[tuple[int, int, Span]]] = defaultdict(list)
        truncated = 0
        for number, (example, pairs) in enumerate(zip(examples, options, strict=True)):
            spans, was_cut = self._spans([(ids[context], ids[ending]) for context, ending in pairs])
            truncated += was_cut
            # Questions on one passage run it once, unless each has cut it in a place of its own.
            group = groups[example.texts[0] if rule.rule == "answer" and not was_cut else number]
            group += [(number, option, span) for option, span in enumerate(spans) if span.scored > 0]
        members = [group[start : start + 32] for group in groups.values() for start in range(0, len(group), 32)]
        totals = span_log_probs(self.model, [[span for *_, span in group] for group in members], self.hardware, title)
        scores = [[-np.inf] * len(pairs) for pairs in options]  # an option with nothing to score cannot win
        for group, sums in zip(members, totals, strict=True):
            for (number, option, span), total in zip(group, sums, strict=True):
                scores[number][option] = total if rule.rule == "next-word" else total / span.scored
        return scores, truncated

    def _spans(self, options: list[tuple[list[int], list[int]]]) -> tuple[list[Span], bool]:
        """Truncate contexts from the left, equally for all options, and an over-long ending from the right."""
        start = list(self.tokenizer.text_opening)
        if not start and self.tokenizer.end_of_text_id is not None:  # in its training, texts came after that token
            start = [self.tokenizer.end_of_text_id]
        room = self.model.config.n_positions + 1 - len(start)
        excess = max(0, *(len(context) + len(ending) - room for context, ending in options))
        spans = []
        for context, ending in options:
            before = start + context[min(excess, max(len(context) - 1, 0)) :]
            ids = (before + ending)[: room + len(start)]
            spans.append(Span(np.array(ids), len(ids) - max(len(before), 1)))
        return spans, excess > 0


def options_of(rule: ZeroShot, example: Example) -> list[Option]:
    """Return the context and the continuation whose likelihood decides each possible answer."""
    text = " ".join(filter(None, example.texts))
    if rule.rule == "threshold":
        return [("", text)]
    if rule.rule == "next-word":
        return [(f"{text} {rule.prompt}".rstrip(), f" {word}") for word in rule.words]
    if rule.rule == "answer":
        return [(text, f" {answer}" if answer else "") for answer in example.choices]
    before, after = _around_pronoun(example)
    # Candidates are listed as they open a sentence ("The dog"), and mostly go into the middle of one.
    names = [
        re.sub(r"^(The|An?)\b", lambda word: word[0].lower(), name) if before else name for name in example.choices
    ]
    return [(before + name, after or ".") for name in names]


def _around_pronoun(example: Example) -> tuple[str, str]:
    """Split a sentence at its pronoun. By DPRD's rule, a pronoun that occurs twice means its first occurrence."""
    sentence, pronoun = example.texts
    word = rf"\b{re.escape(pronoun)}\b"
    if not (match := re.search(word, sentence) or re.search(word, sentence, re.IGNORECASE)):
        raise UsageError(f'The pronoun "{pronoun}" is not a word of its sentence: {sentence}')
    return sentence[: match.start()], sentence[match.end() :]


def best_threshold(scores: np.ndarray, labels: np.ndarray) -> float:
    """Return the threshold with the highest Matthews correlation, calling class 1 above it."""
    order = np.argsort(scores, kind="stable")
    scores, labels = scores[order], labels[order].astype(float)
    below = np.arange(1.0, len(scores) + 1)
    above, positives = len(scores) - below, labels.sum()
    covariance = below * positives - len(scores) * np.cumsum(labels)
    spread = np.sqrt(below * above * positives * (len(scores) - positives))
    correlation = np.divide(covariance, spread, out=np.zeros(len(scores)), where=spread > 0)
    correlation[:-1][scores[:-1] == scores[1:]] = -np.inf  # no threshold can separate equal scores
    return float(scores[correlation.argmax()])


def zero_shot_splits(data: TaskData, split: str | None, max_examples: int | None) -> tuple[Split, Split | None]:
    """Return the split to score, and the training split if the rule needs one to set its threshold."""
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
