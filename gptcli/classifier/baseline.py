"""The baseline that a fine-tuned model has to beat: ridge regression on TF-IDF of word and character n-grams."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from gptcli.data.tasks.examples import Example, Label
from gptcli.data.tasks.recipe import Task
from gptcli.data.tasks.splits import Split, take_sample
from gptcli.model.ngrams import MAX_CHARS, NgramModel, ngram_hashes, tfidf
from gptcli.results import Score
from gptcli.scoring.scores import metrics_of

# These keep it to seconds on any file.
_MAX_EXAMPLES, _MAX_TOTAL_CHARS, _MAX_WEIGHTS, _MAX_EXAMPLES_TIMES_CLASSES = 50_000, 2_000_000, 10_000_000, 200_000
_MAX_ROWS_TO_SOLVE_EXACTLY = 4_000
_RIDGE_PENALTY = 0.5


class BagOfWords:
    def __init__(self, task: Task, train: list[Example]) -> None:
        self.task, outputs = task, max(len(task.labels), 1)
        chars = sum(min(len(text), MAX_CHARS) for e in train for text in (*e.texts, *e.choices)) / len(train)
        most = max(_MAX_ROWS_TO_SOLVE_EXACTLY, min(_MAX_EXAMPLES, _MAX_EXAMPLES_TIMES_CLASSES // outputs))
        self.train, _ = take_sample(train, min(most, int(_MAX_TOTAL_CHARS / max(chars, 1))))

        texts = [text for example in self.train for text in (*example.texts, *example.choices)]
        hashes, counts = np.unique(np.concatenate([np.unique(ngram_hashes(t)) for t in texts]), return_counts=True)
        kept = np.sort(np.argsort(-counts, kind="stable")[: _MAX_WEIGHTS // outputs])
        self._vocabulary, self._idf = hashes[kept], np.log((1 + len(texts)) / (1 + counts[kept])) + 1
        self._weights, self._bias = fit_ridge(self.features(self.train), self.targets(self.train))

    def beside(self, score: Score, split: Split, predictions: Sequence[Label] | None = None) -> Score:
        """Return a model's score on a split with this baseline's added, from its own or the given `predictions`."""
        if not split.examples:
            return score
        metrics = metrics_of(self.task, split, predictions or self.predict(split.examples))
        return score.model_copy(update={"bag_of_words": metrics, "bag_of_words_examples": len(self.train)})

    def predict(self, examples: Sequence[Example]) -> list[Label]:
        scores = self.features(examples) @ self._weights + self._bias
        if self.task.format == "multiple-choice":
            ends = np.cumsum([len(example.choices) for example in examples])
            return [int(some.argmax()) for some in np.split(scores, ends[:-1])]
        if self.task.is_multi_label:
            return list(map(tuple, (scores > 0).astype(int).tolist()))
        return (scores[:, 0] if self.task.regression else scores.argmax(axis=1)).tolist()

    def as_model(self, blend_weights: np.ndarray) -> NgramModel:
        return NgramModel(self._vocabulary, self._idf, self._weights.astype(np.float32), self._bias, blend_weights)

    def targets(self, examples: Sequence[Example]) -> np.ndarray:
        """Return the regression targets, or else 1 for each right class, label or choice and -1 for the others."""
        if self.task.format == "multiple-choice":
            return np.array([[1.0 if n == e.label else -1.0] for e in examples for n in range(len(e.choices))])
        labels = np.array([example.label for example in examples])
        if self.task.regression:
            return labels[:, None]
        return 2.0 * (labels if self.task.is_multi_label else np.eye(len(self.task.labels))[labels]) - 1

    def features(self, examples: Sequence[Example]) -> Any:
        """Return a sparse matrix. A pair of texts also gets the n-grams that both have, and their cosine similarity."""
        if self.task.format == "classification":
            return self._tfidf([example.texts[0] for example in examples])
        pairs = [pair for e in examples for pair in [[" ".join(e.texts), one] for one in e.choices] or [[*e.texts]]]
        first, second = (self._tfidf(texts) for texts in zip(*pairs, strict=True))
        shared = first.multiply(second)
        own = [first + second] if self.task.format == "similarity" else [first, second]
        return sparse.hstack([*own, shared, sparse.csr_matrix(shared.sum(axis=1))], format="csr")

    def _tfidf(self, texts: Sequence[str]) -> Any:
        indices, values = zip(*(tfidf(text, self._vocabulary, self._idf) for text in texts), strict=True)
        content = (np.concatenate(values), np.concatenate(indices), np.cumsum([0, *map(len, indices)]))
        return sparse.csr_matrix(content, shape=(len(texts), len(self._vocabulary)))


def fit_ridge(features: Any, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights, (features, outputs), and the bias, which is the mean of the targets."""
    rows, bias = features.shape[0], targets.mean(axis=0)
    if rows <= _MAX_ROWS_TO_SOLVE_EXACTLY:  # importing scikit-learn would take longer than solving this
        gram = (features @ features.T).toarray() + _RIDGE_PENALTY * np.eye(rows)
        return features.T @ np.linalg.solve(gram, targets - bias), bias
    from sklearn.linear_model import ridge_regression

    weights = ridge_regression(features, targets - bias, _RIDGE_PENALTY, solver="sparse_cg", tol=1e-2)
    return weights.reshape(targets.shape[1], -1).T, bias
