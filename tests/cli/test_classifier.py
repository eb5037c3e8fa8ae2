"""Using a classifier: probabilities, sets of labels, the baseline, mistakes, and all that from Python."""

import random
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import transformers as hf
from scipy import sparse
from sklearn.linear_model import ridge_regression

from gptcli import api
from gptcli.classifier import baseline
from gptcli.data.tasks.examples import Example
from gptcli.data.tasks.inputs import Inputs
from gptcli.data.tokenizer import Tokenizer
from tests.support import (
    error_of,
    read_lines,
    read_rows,
    run,
    run_json,
    sentence,
    sets,
    task_rows,
    write_rows,
    write_task,
)

QUICKLY = ["--lr", 2e-3, "--batch-size", 16]
TOKENIZER = Tokenizer.learn([], 257).with_task_tokens()


def test_probabilities_have_a_column_for_each_class(classifier):
    run("predict", classifier, write_task("new.csv", "classification", 9), "--out", "out.jsonl", "--probabilities")
    for row in read_lines("out.jsonl"):
        assert row["probability_Good"] + row["probability_Bad"] == pytest.approx(1)
        assert row[f"probability_{row['label']}"] == row["confidence"] > 0.5


def test_sets_of_labels_are_learnt_scored_and_exported(pretrained):
    rng = random.Random(0)
    texts = [sentence(rng, rng.random() < 0.5) for _ in range(400)]
    rows = [{"text": text, "tags": "|".join(word for word in ("is", "very") if f" {word} " in text)} for text in texts]
    flags = ["--multi-label", "--model", pretrained, *QUICKLY, "--epochs", 6]
    result = run_json("finetune", "--train", write_rows("tags.csv", rows), *flags)
    assert list(result["metrics"]) == list(result["bag_of_words"]) == ["f1_micro", "f1_macro"]
    assert min(result["metrics"].values()) > 0.9 and [one["label"] for one in result["classes"]] == ["is", "very"]
    assert "very" in run("eval", "runs/tags", "--mistakes", "wrong.csv").stdout
    run(
        "predict",
        "runs/tags",
        write_rows("new.csv", rows[:9]),
        "--out",
        "out.jsonl",
        "--probabilities",
        "--precision",
        "fp32",
    )
    run("export", "runs/tags", "--out", "stock")
    stock = hf.pipeline("text-classification", model="stock")(texts[:9], top_k=None)
    for row, answers in zip(read_lines("out.jsonl"), stock, strict=True):
        assert row["prediction"] == sorted(one["label"] for one in answers if one["score"] > 0.5)
        assert all(row[f"probability_{one['label']}"] == pytest.approx(one["score"], abs=1e-5) for one in answers)


def test_a_rare_class_is_predicted_by_default(pretrained):
    def rows(seed):
        """Three of the eight good texts are of the rare class, so only its weight makes it the better guess."""
        texts = ["the cat is good."] * 8 + ["the dog was bad."] * 40
        return [{"text": f"{seed} {n}: {text}", "label": "rare" if n < 3 else "usual"} for n, text in enumerate(texts)]

    files = ["--train", write_rows("a.csv", rows(1)), "--dev", write_rows("b.csv", rows(2))]
    command = ["finetune", *files, "--model", pretrained, "--steps", 2]
    recalls = [
        run_json(*command, *flags, "--overwrite")["classes"][0]["recall"]
        for flags in ([], sets(class_weight="balanced"), sets(class_weight="none"))
    ]
    assert recalls == [1, 1, 0]


@pytest.mark.parametrize("kind", ["classification", "similarity", "multiple-choice", "regression"])
def test_a_model_that_does_not_beat_the_bag_of_words_is_told_so(pretrained, kind):
    command = ["finetune", "--train", write_task("a.csv", kind, 200), "--model", pretrained, "--steps", 1, "--lr", 1e-9]
    command += ["--method", "paper"]  # whose head starts out random
    said = run(*command).stdout
    assert "does not beat the TF-IDF baseline" in said and "(95%: " in said
    baseline = run_json(*command)["bag_of_words"]
    assert next(iter(baseline.values())) > 0.9 and run_json("eval", "runs/a")["bag_of_words"] == baseline
    Path("a.csv").rename("b.csv")
    assert run_json("eval", "runs/a")["bag_of_words"] == baseline  # from the rows that the run stored


def test_mistakes_come_with_their_texts_the_most_confident_first(classifier):
    rows = task_rows("classification", 12, seed=5)
    for row in rows[:3]:
        row["label"] = "Bad" if row["label"] == "Good" else "Good"
    run("eval", classifier, "--file", write_rows("a.csv", rows), "--mistakes", "wrong.csv")
    wrong = read_rows("wrong.csv")
    assert {(row["text"], row["label"]) for row in wrong} == {(row["text"], row["label"]) for row in rows[:3]}
    assert wrong == sorted(wrong, key=lambda row: -float(row["confidence"]))
    assert "never overwrites" in error_of("eval", classifier, "--file", "a.csv", "--mistakes", "a.csv", "--overwrite")


def test_predictions_that_the_user_has_corrected_are_not_replaced(classifier):
    command = ["predict", classifier, write_task("new.csv", "classification", 3), "--out", "out.csv"]
    Path("out.csv").touch()
    run(*command)
    corrected = Path("out.csv").read_text().replace("Good", "Bad")
    Path("out.csv").write_text(corrected)
    assert "--overwrite" in error_of(*command) and Path("out.csv").read_text() == corrected
    assert "never overwrites" in error_of(*command[:-1], classifier.parent / "reviews.csv", "--overwrite")
    run(*command, "--overwrite")
    assert len(read_rows("out.csv")) == 3


@pytest.mark.parametrize(("keep", "kept"), [("head", "012345"), ("tail", "456789"), ("both", "012789")])
def test_which_part_of_a_long_text_stays_and_its_middle_is_never_tokenised(keep, kept, monkeypatch):
    encode, sizes = TOKENIZER.encode, []
    monkeypatch.setattr(TOKENIZER, "encode", lambda texts: sizes.extend(map(len, texts)) or encode(texts))
    inputs = Inputs(
        [Example(("0123456789",)), Example(("0123456789" * 100_000,))], "classification", TOKENIZER, 8, keep
    )
    assert [TOKENIZER.decode(inputs.sequences(n)[0][1:-1].tolist()) for n in (0, 1)] == [kept, kept]
    assert inputs.truncated == 2 and max(sizes) < 110_000


def test_keeping_the_tail_is_suggested_remembered_and_exported(pretrained):
    rows = [row | {"text": "the road is fine. " * 20 + row["text"]} for row in task_rows("classification", 20)]
    command = ["finetune", "--train", write_rows("a.csv", rows), "--model", pretrained, "--steps", 1]
    assert "long_text=tail" in run(*command).stderr
    run(*command, *sets(long_text="tail"), "--overwrite")
    run("export", "runs/a", "--out", "stock")
    ours = [row["confidence"] for row in api.predict("runs/a", rows, precision="fp32").predictions]
    stock = hf.pipeline("text-classification", model="stock")([row["text"] for row in rows], truncation=True)
    assert len(set(ours)) > 10 and ours == pytest.approx([answer["score"] for answer in stock], abs=1e-5)


def test_a_list_a_frame_and_a_dataset_are_the_same_run_as_their_file(pretrained):
    rows = task_rows("classification", 30)
    options = {"model": pretrained, "steps": 1, "out": "run"}
    first = api.finetune(train=write_rows("a.csv", rows), **options)
    for data in (rows, pd.DataFrame(rows), datasets.Dataset.from_list(rows).class_encode_column("label")):
        assert api.finetune(train=data, **options) == first
        assert api.evaluate("run", file=data).metrics == api.evaluate("run", file="a.csv").metrics
    assert (
        api.finetune(train=[tuple(row.values()) for row in rows], **options | {"out": "other"}).metrics == first.metrics
    )


def test_a_loaded_model_predicts_every_item_without_loading_again(classifier, monkeypatch):
    model = api.load(classifier)
    monkeypatch.setattr("gptcli.runs.models.StoredModel.weights", None)
    texts = ["the dog is good. the cat is kind.", " ", None, "the dog was bad. the cat was grim."]
    for data in (texts, pd.Series(texts), pd.DataFrame({"text": texts})):
        found = model.predict(data, probabilities=True).predictions
        assert len(found) == 4 and [found[n]["prediction"] for n in (0, 3)] == ["Good", "Bad"]
        assert list(found[0]) == ["prediction", "confidence", "out_of_scope", "probability_Bad", "probability_Good"]


@pytest.mark.parametrize("shape", [(30, 200), (200, 30)])
def test_the_baselines_own_solver_equals_scikit_learns(shape, monkeypatch):
    features = sparse.random(*shape, density=0.2, format="csr", random_state=0)
    targets = np.random.default_rng(0).normal(size=(shape[0], 3))
    expected = ridge_regression(features, targets - targets.mean(axis=0), baseline._RIDGE_PENALTY, solver="cholesky").T
    np.testing.assert_allclose(baseline.fit_ridge(features, targets)[0], expected, atol=1e-9)
    monkeypatch.setattr(baseline, "_MAX_ROWS_TO_SOLVE_EXACTLY", 0)
    np.testing.assert_allclose(baseline.fit_ridge(features, targets)[0], expected, atol=0.05)
