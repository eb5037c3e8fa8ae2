import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics as sklearn

from gptcli.data.tasks.examples import Example
from gptcli.data.tasks.recipe import find_task
from gptcli.data.tasks.splits import Split
from gptcli.metrics import METRICS, find_metric
from gptcli.results import CellScore
from gptcli.scoring import intervals
from gptcli.studies.recipe import Claim
from gptcli.studies.report.claims import judge
from gptcli.studies.report.scores import Summary

CLAIM = Claim(text="a beats b", better="a", worse="b")
TRIALS = 120
FORMULAS = {
    "accuracy": sklearn.accuracy_score,
    "f1": partial(sklearn.f1_score, zero_division=0),
    "f1_micro": partial(sklearn.f1_score, average="micro", zero_division=0),
    "f1_macro": partial(sklearn.f1_score, average="macro", zero_division=0),
    "matthews_correlation": sklearn.matthews_corrcoef,
    "pearson": lambda truth, guess: stats.pearsonr(truth, guess).statistic,
    "spearmanr": lambda truth, guess: stats.spearmanr(truth, guess).statistic,
    "rmse": sklearn.root_mean_squared_error,
}


def verdict_on(task, examples, predictions, with_intervals=False):
    """Judge variants a and b. `predictions` has, for each, a list of answers for each seed."""
    scores = []
    for variant, by_seed in predictions.items():
        for seed, answers in enumerate(by_seed):
            folder = Path(f"{variant}-{seed}")
            folder.mkdir()
            rows = [{"label": e.label, "part": e.part, "prediction": p} for e, p in zip(examples, answers, strict=True)]
            (folder / "scores-dev.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
            known = {"study": "s", "task": task.name, "split": "dev", "status": "done", "step": None}
            resampled = intervals.jackknife(task, examples, answers)
            metrics = {task.metrics[0]: resampled.value}
            known["interval"] = intervals.score_interval(resampled) if with_intervals else None
            scores.append(CellScore(**known, folder=str(folder), variant=variant, seed=seed, metrics=metrics))
    split = Split("dev", examples, len(examples))
    return judge("s", CLAIM, [task], scores, {score.folder: split for score in scores})


@pytest.mark.parametrize(
    ("a", "b", "verdict"),
    [
        ([0.7], [0.6], "supported"),
        ([0.6], [0.7], "contradicted"),
        ([0.6], [0.6], "not resolved"),
        ([0.9, 0.5, 0.7], [0.6, 0.6, 0.6], "not resolved"),  # a clear mean difference, but the seeds disagree
        ([0.7], [], "not measured"),
    ],
)
def test_verdicts(a, b, verdict):
    rng, examples = np.random.default_rng(0), [Example((str(number), ""), label=1) for number in range(2000)]
    predictions = {name: [(rng.random(2000) < p).astype(int).tolist() for p in ps] for name, ps in (("a", a), ("b", b))}
    result = verdict_on(find_task("rte"), examples, predictions)
    assert result.verdict == verdict
    if len(a) == len(b) == 1:
        textbook = 1.96 * np.sqrt(sum(p * (1 - p) for p in (*a, *b)) / 2000)
        assert result.high - result.difference == pytest.approx(textbook, rel=0.15)


def test_an_f1_that_always_saying_yes_would_match_is_at_chance():
    examples = [Example((str(number), ""), label=int(number % 3 == 0)) for number in range(900)]
    coins = np.random.default_rng(0).random(900)
    answers = {"a": [(coins < 0.9).astype(int).tolist()], "b": [(coins < 0.1).astype(int).tolist()]}
    result = verdict_on(find_task("qqp"), examples, answers, with_intervals=True)
    assert result.low > 0.2 and result.reason == "both sides are at chance"


def test_an_interval_over_two_seeds_stays_within_its_metrics_range():
    assert Summary("accuracy", [0.52, 0.72], frozenset(), margins=(0.01, 0.01)).interval == (0, 1)
    assert Summary("pearson", [0.1, 0.5], frozenset(), margins=(0.01, 0.01)).interval == (-1, 1)


def test_three_examples_settle_nothing():
    examples = [Example((text, ""), label=1) for text in "xyz"]
    assert verdict_on(find_task("rte"), examples, {"a": [[1] * 3], "b": [[0] * 3]}).verdict == "not resolved"
    low, high = intervals.score_interval(intervals.jackknife(find_task("rte"), examples, [1] * 3))
    assert low < 0.44 and high == pytest.approx(1)  # Wilson's own lower end for 3 of 3 is 0.44


def test_with_no_example_noise_the_interval_is_students():
    differences = np.array([0.01, 0.04, 0.02])
    margin = intervals.welch_margin([(0, 99), (differences.var(ddof=1) / 3, 2)])
    assert differences.mean() + margin == pytest.approx(stats.ttest_1samp(differences, 0).confidence_interval().high)


# A task, its headline metric, the passages or premises in each part, and the examples that share one.
KINDS = [
    ("sst2", "accuracy", {None: 60}, 1),
    ("mrpc", "f1", {None: 60}, 1),
    ("cola", "matthews_correlation", {None: 60}, 1),
    ("snli", "f1_macro", {None: 40}, 3),
    ("mnli", "accuracy", {"matched": 160, "mismatched": 20}, 1),
    ("race", "accuracy", {"middle": 12, "high": 28}, 5),
    ("stsb", "pearson", {None: 40}, 1),
    ("stsb", "spearmanr", {None: 30}, 1),
    ("stsb", "rmse", {None: 40}, 1),
]


def simulate(task, sizes, together, rng):
    """Return examples, and the answers of two equally good models. Each does well or badly on a whole passage."""
    parts = [part for part, size in sizes.items() for _ in range(size * together)]
    classes = len(task.labels) or 4
    truth = rng.normal(size=len(parts)) if task.regression else rng.integers(classes, size=len(parts))
    examples = [Example((str(n // together), str(n)), (), y, parts[n]) for n, y in enumerate(truth.tolist())]

    def answers():
        if task.regression:
            return truth + rng.normal(size=len(truth))
        knows = np.repeat(rng.random(len(truth) // together) < 0.5, together)
        return np.where(knows, truth, rng.integers(classes, size=len(truth)))

    return examples, answers().tolist(), answers().tolist()


@pytest.mark.parametrize(("name", "metric", "sizes", "together"), KINDS, ids=[f"{k[0]} {k[1]}" for k in KINDS])
def test_intervals_cover_the_truth_95_times_in_100(name, metric, sizes, together):
    task, rng = find_task(name).model_copy(update={"metrics": [metric]}), np.random.default_rng(0)
    population, answers, _ = simulate(task, {None: 10_000}, 1, rng)
    true_score = FORMULAS[metric]([example.label for example in population], answers)
    false_verdicts = missed_scores = 0
    for _ in range(TRIALS):
        examples, *answers = simulate(task, sizes, together, rng)
        a, b = (intervals.jackknife(task, examples, one) for one in answers)
        _, (low, high) = intervals.difference_interval([[(a, b)]])
        false_verdicts += not low <= 0 <= high
        low, high = intervals.score_interval(a)
        missed_scores += not low <= true_score <= high
    # 6 misses are expected. A true 95% interval has none, or more than 13, in under 1% of such tests.
    assert 1 <= false_verdicts <= 13 and 1 <= missed_scores <= 13


@pytest.mark.filterwarnings("ignore")
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=2, max_size=12), st.sampled_from([*FORMULAS]))
def test_the_formulas_equal_those_of_scikit_learn_and_scipy(rows, metric):
    truth, guess = np.array(rows).T % (2 if metric == "f1" else 4)
    expected = FORMULAS[metric](truth, guess)
    assert METRICS[metric].formula(truth, guess) == pytest.approx(expected, nan_ok=True, abs=1e-9)


@given(st.lists(st.tuples(*[st.integers(0, 1)] * 6), min_size=1, max_size=6), st.sampled_from(["f1_micro", "f1_macro"]))
def test_so_do_those_for_label_sets(rows, metric):
    truth, guess = np.hsplit(np.array(rows), 2)
    assert METRICS[metric].formula(truth, guess) == pytest.approx(FORMULAS[metric](truth, guess))


def test_a_part_has_the_metric_of_its_whole():
    names = ["f1_matched", "f1_macro_matched", "rmse_high"]
    assert [find_metric(name).title for name in names] == ["F1", "macro F1", "RMSE"]


def test_a_difference_stays_within_what_its_metric_allows():
    examples = [Example((text, ""), label=1) for text in "xyz"]
    result = verdict_on(find_task("rte"), examples, {"a": [[1, 1, 1]], "b": [[0, 0, 1]]})
    assert result.low < 0 and result.difference == pytest.approx(2 / 3) and result.high == 1
