"""predict --labels: sorting texts with a plain language model."""

import pytest

from gptcli import api
from tests.support import error_of, read_rows, run, run_json, task_rows, write_rows


def test_a_plain_language_model_sorts_a_file_in_any_order_of_rows(pretrained):
    rows = task_rows("classification", 20)
    flags = ["--labels", "good, bad,boat", "--probabilities", "--precision", "fp32"]
    run("predict", pretrained, write_rows("a.csv", rows), *flags, "--out", "out.csv", "--overwrite")
    written = read_rows("out.csv")
    assert list(written[0])[2:] == [
        "prediction",
        "confidence",
        "probability_good",
        "probability_bad",
        "probability_boat",
    ]
    assert all(row[f"probability_{row['prediction']}"] == row["confidence"] for row in written)
    model = api.load(pretrained, labels=["good", "bad", "boat"], precision="fp32")
    backwards = model.predict(rows[::-1]).predictions[::-1]
    assert [row["confidence"] for row in backwards] == pytest.approx(
        [float(row["confidence"]) for row in written], abs=1e-4
    )
    assert len({round(row["confidence"], 3) for row in backwards}) > 1 and model.predict([]).predictions == []


def test_a_text_gets_the_name_that_it_is_most_like_alone_or_among_others(pretrained, monkeypatch):
    names = ["good", "bad", "boat"]
    command = ["predict", pretrained, "--labels", ",".join(names), "--precision", "fp32", "--text"]
    (alone,) = run_json(*command, "boat")["predictions"]
    assert run_json(*command, "the cat", "--threshold", 1)["unanswered"] == 1
    model = api.load(pretrained, labels=names, precision="fp32")
    monkeypatch.setattr("gptcli.runs.models.StoredModel.weights", None)
    together = model.predict(names).predictions
    assert [row["prediction"] for row in together] == names
    assert together[2]["confidence"] == pytest.approx(alone["confidence"], abs=1e-4)


def test_labels_and_the_model_must_go_together(pretrained, classifier):
    assert "--labels" in error_of("predict", pretrained, "--text", "a")
    assert "its own labels" in error_of("predict", classifier, "--text", "a", "--labels", "a,b")
    for labels in ("a", "a,,b", "a,b,A"):
        assert "different names" in error_of("predict", pretrained, "--text", "a", "--labels", labels)


@pytest.mark.parametrize("labels", ["-1,1", "B+,B,B-"])
def test_labels_that_differ_only_in_a_sign_do_not_tie(pretrained, labels):
    (row,) = api.predict(pretrained, text="the cat is good.", labels=labels, probabilities=True).predictions
    assert len({f"{row[f'probability_{name}']:.3g}" for name in labels.split(",")}) == len(labels.split(","))
