import json
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from gptcli.data.tasks import find_task
from gptcli.results import CellScore
from gptcli.studies.recipe import Claim
from gptcli.studies.report.claims import judge, margin_of


def cell(variant, seed, accuracy, rng):
    right, folder = rng.random(2000) < accuracy, Path(f"{variant}-{seed}")
    folder.mkdir(exist_ok=True)
    (folder / "scores-dev.jsonl").write_text(
        "".join(json.dumps({"label": 1, "prediction": int(r)}) + "\n" for r in right)
    )
    known = {"study": "s", "task": "rte", "split": "dev", "status": "done", "step": None, "folder": str(folder)}
    return CellScore(**known, variant=variant, seed=seed, metrics={"accuracy": right.mean()})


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
    rng = np.random.default_rng(0)
    scores = [cell(name, seed, p, rng) for name, values in (("a", a), ("b", b)) for seed, p in enumerate(values)]
    result = judge("s", Claim(text="a beats b", better="a", worse="b"), [find_task("rte")], scores)
    assert result.verdict == verdict
    if len(a) == len(b) == 1:
        textbook = 1.96 * np.sqrt(sum(p * (1 - p) for p in (*a, *b)) / 2000)
        assert result.high - result.difference == pytest.approx(textbook, rel=0.35)


def test_with_no_example_noise_the_interval_is_students():
    differences = np.array([0.01, 0.04, 0.02])
    assert differences.mean() + margin_of(differences, 0) == pytest.approx(
        stats.ttest_1samp(differences, 0).confidence_interval().high
    )
