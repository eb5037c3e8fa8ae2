"""The baseline that a fine-tuned model has to beat: TF-IDF of words and word pairs, with a linear model."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from gptcli.data.tasks.examples import Example, Label
from gptcli.data.tasks.recipe import Task
from gptcli.data.tasks.splits import Split, take_sample
from gptcli.results import Score
from gptcli.scoring.scores import metrics_of

# These keep it to seconds on any file.
_MOST_EXAMPLES, _MOST_CHARS_IN_A_TEXT, _MOST_CHARS, _MOST_WEIGHTS = 50_000, 5_000, 5_000_000, 10_000_000
_MOST_EXAMPLES_TIMES_CLASSES = 2_000_000
_WORD = r"[\u0e00-\u0e7f\u3040-\u9fff]|\w+|\S"  # scripts without spaces go by the character


class BagOfWords:
    def __init__(self, task: Task, train: list[Example]) -> None:
        from sklearn.feature_extraction.text import TfidfVectorizer
        from sklearn.linear_model import Ridge
        from sklearn.multiclass import OneVsRestClassifier
        from sklearn.svm import LinearSVC

        self.task, classes = task, max(len(task.labels), 1)
        chars = np.mean([sum(map(len, _texts(example))) for example in train])
        most = min(_MOST_EXAMPLES, _MOST_EXAMPLES_TIMES_CLASSES // classes, int(_MOST_CHARS / chars))
        self.train, _ = take_sample(train, most)
        options = {"ngram_range": (1, 2), "sublinear_tf": True, "max_features": _MOST_WEIGHTS // classes}
        self._words = TfidfVectorizer(token_pattern=_WORD, **options)
        self._words.fit([text for example in self.train for text in _texts(example)])

        targets = [example.label for example in self.train]
        if task.format == "multiple-choice":  # each answer is right or wrong
            targets = [int(n == example.label) for example in self.train for n in range(len(example.choices))]
        self._model = Ridge() if task.regression else OneVsRestClassifier(LinearSVC(random_state=0))
        with warnings.catch_warnings(action="ignore"):  # such as for a label that is not in the sample
            self._model.fit(self._features(self.train), np.array(targets))

    def beside(self, score: Score, split: Split) -> Score:
        """Return a model's score on a split, with this baseline's added."""
        metrics = metrics_of(self.task, split, self.predict(split.examples))
        return score.model_copy(update={"bag_of_words": metrics, "bag_of_words_examples": len(self.train)})

    def predict(self, examples: Sequence[Example]) -> list[Label]:
        features = self._features(examples)
        if self.task.format == "multiple-choice":
            ends = np.cumsum([len(example.choices) for example in examples])
            return [int(scores.argmax()) for scores in np.split(self._model.decision_function(features), ends[:-1])]
        return [tuple(label) if isinstance(label, list) else label for label in self._model.predict(features).tolist()]

    def _features(self, examples: Sequence[Example]) -> Any:
        """A pair also gets the words that its two texts share, and how alike they are."""
        if self.task.format == "classification":
            return self._words.transform([_texts(example)[0] for example in examples])
        pairs = [pair for example in examples for pair in _pairs(example)]
        first, second = (self._words.transform(texts) for texts in zip(*pairs, strict=True))
        shared = first.multiply(second)
        own = [first + second] if self.task.format == "similarity" else [first, second]
        return sparse.hstack([*own, shared, sparse.csr_matrix(shared.sum(axis=1))], format="csr")


def _texts(example: Example) -> list[str]:
    return [text[:_MOST_CHARS_IN_A_TEXT] for text in (*example.texts, *example.choices)]


def _pairs(example: Example) -> list[tuple[str, str]]:
    texts = _texts(example)
    context, choices = texts[: len(example.texts)], texts[len(example.texts) :]
    return [(" ".join(context), choice) for choice in choices] or [(context[0], context[1])]
