"""`export --onnx`: the folder agrees with its run, needs neither torch nor gptcli, and serves requests."""

import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from gptcli import api
from tests.onnx_server import serving
from tests.stock_models import save_decoder
from tests.support import error_of, run, run_json, run_python, sets, task_rows, write_rows, write_task

TEXTS = ["the cat is good.", "", "  the dog\r\nwas grim. ", "東京 🙂 <|extract|>", "the mill was bad. " * 200 + "fine."]


def load(folder):
    return runpy.run_path(str(Path(folder, "classifier.py")))["Classifier"](folder)


def assert_agrees(run_folder, folder, rows):
    texts = [text for row in rows for text in ([row] if isinstance(row, str) else row)]
    has_classes = bool(load(folder).config["labels"])
    expected = api.predict(run_folder, text=texts, probabilities=has_classes, precision="fp32").predictions
    for found, wanted in zip(load(folder).predict(rows, probabilities=True), expected, strict=True):
        assert list(found) == list(wanted)
        assert all(found[key] == pytest.approx(wanted[key], abs=1e-4) for key in found)


@pytest.mark.parametrize(
    ("kind", "base", "settings"),
    [
        ("classification", "llama", {"prompt": 'Sort "{text}" as', "long_text": "both", "max_length": 24}),
        ("classification", "own", {"method": "paper", "pooling": "mean", "long_text": "tail"}),
        ("entailment", "own", {"method": "paper"}),
        ("similarity", "gpt_neox", {"prompt": "Is {text} like {other}?", "max_length": 25}),
        ("regression", "own", {}),
    ],
)
def test_an_fp32_export_gives_the_runs_predictions(pretrained, kind, base, settings):
    model = pretrained if base == "own" else save_decoder("given", base)
    run("finetune", "--train", write_task("a.csv", kind, 30), "--model", model, "--steps", 3, *sets(**settings))
    result = run_json("export", "runs/a", "--onnx", "--precision", "fp32", "--out", "out")
    assert result["compared"] > 20 and result["changed"] == 0
    pairs = [(first, second) for first in TEXTS[::2] for second in TEXTS[::2]]
    assert_agrees("runs/a", "out", TEXTS if kind == "classification" else pairs)


def test_sets_of_labels_blended_with_ngrams(pretrained, monkeypatch):
    monkeypatch.setattr("gptcli.jobs.finetune.choose_blend", lambda *given: __import__("numpy").array([0.5, 4.0]))
    rows = [row | {"label": row["label"] + ";cat" * ("cat" in row["text"])} for row in task_rows("classification", 40)]
    file = write_rows("a.csv", rows)
    run("finetune", "--train", file, "--multi-label", "--model", pretrained, "--steps", 3, *sets(ngrams=True))
    assert "Add --onnx" in error_of("export", "runs/a", "--out", "out")
    run("export", "runs/a", "--onnx", "--precision", "fp32", "--out", "out")
    assert_agrees("runs/a", "out", TEXTS)
    assert load("out").predict("the cat is good.")[0]["prediction"] == ["cat", "Good"]


@pytest.fixture(scope="module")
def exported(classifier, tmp_path_factory):
    folder = tmp_path_factory.mktemp("onnx") / "out"
    result = run_json("export", classifier, "--onnx", "--out", folder)
    assert result["compared"] > 100 and result["changed"] <= 1
    return folder


def test_the_default_is_in_8_bits_and_needs_neither_torch_nor_gptcli(classifier, exported):
    run("export", classifier, "--onnx", "--precision", "fp32", "--out", "exact")
    assert (exported / "model.onnx").stat().st_size < Path("exact/model.onnx").stat().st_size / 2
    program = (
        "import sys; sys.modules.update(torch=None, gptcli=None, transformers=None); from classifier import Classifier;"
        "print([row['prediction'] for row in Classifier().predict(['the cat is good.', 'the dog was bad.'])])"
    )
    assert run_python("-B", "-c", program, env={"PYTHONPATH": str(exported)}).stdout == "['Good', 'Bad']\n"
    published = b"".join(path.read_bytes() for path in exported.iterdir())
    assert not any(name.encode() in published for name in (str(classifier.parent), "reviews.csv", sys.prefix))


def test_the_requirements_admit_the_tested_versions_and_no_later_major_one(exported):
    requirements = list(map(Requirement, (exported / "requirements.txt").read_text().split()))
    assert {one.name for one in requirements} >= {"tokenizers", "onnxruntime"}
    for one in requirements:
        tested = Version(version(one.name))
        assert tested in one.specifier and f"{tested.major + 1}.0" not in one.specifier


def test_what_cannot_be_exported_is_refused(pretrained, classifier, exported, monkeypatch):
    assert "not a fine-tuned run" in error_of("export", pretrained, "--onnx", "--out", "out")
    assert "--overwrite" in error_of("export", classifier, "--onnx", "--out", exported)
    assert "fp32" in error_of("export", classifier, "--precision", "int8", "--out", "out")
    monkeypatch.setattr("gptcli.export.verify._MAX_MEAN_ERROR_IN_8_BITS", -1)
    assert "--precision fp32" in error_of("export", classifier, "--onnx", "--out", "out", status=1)
    monkeypatch.setattr("gptcli.export.onnx.find_spec", lambda name: None)
    assert "pip install onnx onnx-ir onnxruntime" in error_of("export", classifier, "--onnx", "--out", "out")
    assert not Path("out").exists()


@pytest.fixture(scope="module")
def ask(exported):
    with serving(exported) as ask:
        yield ask


def test_the_server_answers_many_clients_at_once(ask):
    assert ask(path="health") == (200, {"status": "ok"})
    status, answer = ask({"inputs": "the cat is good."})
    assert status == 200 and [entry["label"] for entry in answer] == ["Good", "Bad"]
    assert sum(entry["score"] for entry in answer) == pytest.approx(1, abs=1e-5)
    batch = {"inputs": [["the cat is good."], ["the dog was bad."]]}
    with ThreadPoolExecutor(16) as pool:
        for status, answers in pool.map(ask, [batch] * 32):
            assert status == 200 and [ranked[0]["label"] for ranked in answers] == ["Good", "Bad"]


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"{", 422),
        (b"\xff", 422),
        (b"[" * 5000, 422),
        ({"inputs": 3}, 422),
        ({"inputs": []}, 422),
        ({"inputs": ["a", "pair"]}, 422),
        ({"inputs": [["a"]] * 65}, 413),
        ({"inputs": "a" * 1_000_000}, 413),
    ],
    ids=range(8),
)
def test_the_server_refuses_bad_requests(ask, body, status):
    found, answer = ask(body)
    assert found == status and answer["error"]


def test_an_export_is_not_scored_on_its_training_rows(classifier, monkeypatch):
    run("export", classifier, "--out", "stock")
    file = classifier.parent / "reviews.csv"
    ours, theirs = (run_json("eval", model, "--file", file) for model in (classifier, "stock"))
    assert ours["overlap"] == theirs["overlap"] > 200
    monkeypatch.setenv("GPTCLI_CACHE", "another-machine")
    assert run_json("eval", "stock", "--file", file)["overlap"] is None
