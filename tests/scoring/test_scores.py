from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from gptcli.data.tasks.examples import Example
from gptcli.data.tasks.recipe import find_task
from gptcli.data.tasks.splits import Split
from gptcli.errors import RunError
from gptcli.metrics import compute
from gptcli.scoring.batched import score_in_batches
from gptcli.scoring.scores import score_predictions
from gptcli.system.hardware import Hardware


def score(task, labels, predictions, parts=None):
    examples = [
        Example((f"{part} {number}",), label=label, part=part)
        for number, (label, part) in enumerate(zip(labels, parts or [None] * len(labels), strict=True))
    ]
    return score_predictions(find_task(task), Split("dev", examples, len(examples)), predictions)


def test_class_metrics_equal_hand_computed_ones():
    result = score("mrpc", [1, 1, 1, 0, 0], [1, 1, 0, 1, 1])
    assert result.metrics == pytest.approx({"f1": 4 / 7, "accuracy": 0.4})
    assert result.baseline == pytest.approx({"f1": 0.75, "accuracy": 0.6})
    assert result.confusion == [[0, 2], [1, 2]] and (result.classes[1].precision, result.classes[1].recall) == (
        0.5,
        2 / 3,
    )
    assert score("cola", [1, 1, 0, 0], [1, 0, 0, 0]).metrics["matthews_correlation"] == pytest.approx(3**-0.5)


def test_regression_keeps_fractions_and_a_constant_answer_is_flagged_and_undefined():
    assert score("stsb", [0.1, 0.2, 0.9], [0.3, 0.4, 0.5]).metrics == pytest.approx(
        {"pearson": 0.917663, "spearmanr": 1}
    )
    constant = score("stsb", [0.1, 0.2, 0.9], [1.0] * 3)
    assert constant.predicts_one_class and constant.metrics == {"pearson": None, "spearmanr": None}


def test_mnli_is_the_mean_of_its_parts_and_race_is_pooled():
    mnli = score("mnli", [0] * 4, [0, 1, 1, 0], ["matched"] * 3 + ["mismatched"])
    assert mnli.metrics == pytest.approx({"accuracy": 2 / 3, "accuracy_matched": 1 / 3, "accuracy_mismatched": 1})
    assert mnli.metric_examples == {"accuracy_matched": 3, "accuracy_mismatched": 1}
    assert score("race", [0] * 4, [0, 1, 1, 0], ["high"] * 3 + ["middle"]).metrics["accuracy"] == 0.5


def test_a_part_has_the_interval_that_it_would_have_alone():
    matched, mismatched = [0, 0, 1] * 10, [0, 1] * 4
    both = score("mnli", [0] * 38, matched + mismatched, ["matched"] * 30 + ["mismatched"] * 8)
    assert both.part_intervals["accuracy_matched"] == pytest.approx(score("rte", [0] * 30, matched).interval)
    assert both.part_intervals["accuracy_mismatched"] == pytest.approx(score("rte", [0] * 8, mismatched).interval)
    low, high = both.part_intervals["accuracy_matched"]
    assert low < 2 / 3 < high


def test_simultaneous_metrics_do_not_disturb_each_other():
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda right: compute(["accuracy"], [1] * right + [0] * (8 - right), [1] * 8), range(8))
    assert [metrics["accuracy"] for metrics in found] == [right / 8 for right in range(8)]


def test_scoring_splits_a_batch_that_runs_out_of_memory():
    def within(limit):
        def work(numbers):
            if len(numbers) > limit:
                raise torch.OutOfMemoryError
            return numbers

        model = torch.nn.ModuleDict({"transformer": torch.nn.Identity()})
        return score_in_batches(model, [3, 9, 1, 5, 7], work, Hardware("cpu", "fp32"), None)

    assert within(2) == [0, 1, 2, 3, 4]
    with pytest.raises(RunError, match="max_length"):
        within(0)


def test_a_part_stands_beside_the_papers_score_for_that_part():
    split = Split("test_middle", [Example(("",), label=0)], 1)
    assert score_predictions(find_task("race"), split, [0]).paper == {"accuracy": 0.629}
