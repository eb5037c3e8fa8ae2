"""Choose the rows of a sheet to label next, and the labels to check, with a linear head on frozen features."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from gptcli.classifier.baseline import BagOfWords
from gptcli.classifier.blend import choose_blend, out_of_fold_scores, probe_logits
from gptcli.classifier.zero_shot import zero_shot_logits
from gptcli.data.tasks.examples import Example
from gptcli.data.tasks.recipe import Task

MIN_ROWS_TO_JUDGE = 20  # fewer labelled rows give no accuracy and no rows to check
_MAX_FRACTION_TO_CHECK = 0.1
_CANDIDATES_PER_ROW = 5


@dataclass
class Probe:
    """A head on frozen features, which fits in milliseconds. Like `finetune`, it may blend in n-grams."""

    task: Task
    examples: list[Example]
    vectors: Tensor  # (examples, width)
    names: Tensor  # the label embeddings, (classes, width)

    def __post_init__(self) -> None:
        self.labelled = torch.tensor([n for n, example in enumerate(self.examples) if example.label is not None]).long()
        self.labels = torch.tensor([-1 if example.label is None else example.label for example in self.examples])
        self.can_fit = len(self.labels[self.labelled].unique()) > 1
        self._blend = None
        if self.can_judge and self.task.format == "classification":
            self._blend = choose_blend(self.task, self._rows(self.labelled), self.vectors[self.labelled], self.names)

    @property
    def can_judge(self) -> bool:
        return self.can_fit and len(self.labelled) >= MIN_ROWS_TO_JUDGE

    def logits(self, train: Tensor, scored: Tensor) -> Tensor:
        """Fit to the rows `train`, and score the rows `scored`. Without two classes to fit, go by their names."""
        if not self.can_fit:
            return zero_shot_logits(self.vectors[scored], self.names)
        logits = probe_logits(self.task, self.vectors[train], self.labels[train], self.names, self.vectors[scored])
        if self._blend is None or not len(scored):
            return logits
        ngrams = BagOfWords(self.task, self._rows(train)).as_model(self._blend)
        return torch.from_numpy(ngrams.blend([example.texts[0] for example in self._rows(scored)], logits.numpy()))

    def out_of_fold(self, every: int = 1, start: int = 0) -> Tensor:
        """Return the labelled rows' logits, each from a head that was fitted to one in `every` of the other folds."""
        rows = self.labelled
        return out_of_fold_scores(
            self.task, self._rows(rows), lambda train, scored: self.logits(rows[train][start::every], rows[scored])
        )

    def _rows(self, indices: Tensor) -> list[Example]:
        return [self.examples[index] for index in indices.tolist()]


def rows_to_label(vectors: Tensor, logits: Tensor | None, count: int) -> list[int]:
    """Choose rows that differ from each other: those nearest to k-means centres.

    With `logits`, the choice is among the rows that the head is least sure of, by the margin between its top two.
    """
    from sklearn.cluster import KMeans

    candidates = torch.arange(len(vectors))
    if logits is not None:
        top = logits.softmax(dim=1).topk(2).values
        candidates = (top[:, 0] - top[:, 1]).argsort(stable=True)[: _CANDIDATES_PER_ROW * count]
    if not 0 < count < len(candidates):
        return candidates[:count].tolist()
    points = F.normalize((vectors - vectors.mean(dim=0)) / vectors.std(dim=0).clamp_min(1e-6))[candidates]
    distances = torch.from_numpy(KMeans(count, random_state=0).fit_transform(points.numpy()))
    chosen: list[int] = []
    for to_centre in distances.T:
        to_centre[chosen] = torch.inf
        chosen.append(int(to_centre.argmin()))
    return candidates[chosen].tolist()


def rows_to_check(logits: Tensor, labels: Tensor) -> list[int]:
    """Choose the rows whose out-of-fold prediction is most clearly not their label, up to a tenth of all."""
    margins = logits.amax(dim=1) - logits.gather(1, labels[:, None])[:, 0]
    worst = margins.argsort(descending=True, stable=True)[: int(_MAX_FRACTION_TO_CHECK * len(labels))]
    return worst[margins[worst] > 0].tolist()
