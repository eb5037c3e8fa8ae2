"""--method prompt, its shortcuts against the plain path, --folds, --dry-run and `resume`."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

from gptcli.classifier.features import FeatureExtractor
from gptcli.classifier.head_init import INITIAL_LOGIT_SCALE, classification_head
from gptcli.classifier.out_of_scope import class_centroids
from gptcli.classifier.recipe import RECIPE, ModelConstants
from gptcli.data.tasks.batches import TaskBatches
from gptcli.data.tasks.examples import Example
from gptcli.data.tasks.inputs import Inputs
from gptcli.data.tasks.recipe import find_task
from gptcli.model.fast.packing import merge, pack
from gptcli.model.weights.transfer import start_task_model
from gptcli.runs.models import find_model
from gptcli.scoring.predictions import Predictor
from gptcli.settings import FinetuneSettings
from gptcli.system.hardware import Hardware
from tests.model.test_decoders import save_decoder
from tests.model.test_flat_batches import DEVICES, KINDS, TOKENIZER, assert_same_update, gradient_of, padded, task_of
from tests.support import (
    MICRO,
    error_of,
    nonsense,
    read_lines,
    read_rows,
    run,
    run_json,
    sets,
    stop_at,
    task_rows,
    weights_of,
    write_rows,
    write_task,
)


@pytest.fixture
def as_if_large(monkeypatch):
    """Give a tiny model the recipe of a large one: a prompt in words, frozen layers and LoRA."""
    models = {"stock": ModelConstants(keep_layers={"classification": 3})}
    for name, value in {"min_parameters": 0, "tuned_layers": 1, "models": models}.items():
        monkeypatch.setitem(vars(RECIPE), name, value)
    save_decoder("qwen2", num_hidden_layers=4, max_position_embeddings=512)
    return ["finetune", "--train", write_task("a.csv", "classification", 40), "--model", "stock", "--precision", "fp32"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_shared_prompt_frozen_states_and_a_short_last_block_give_the_plain_update(kind):
    model, examples, _ = task_of(kind)
    tokenizer, format = TOKENIZER.with_prompt("Read this: " * 9, " and ", " is"), model.config.task_format
    inputs, labels = Inputs(examples, format, tokenizer, 200), torch.tensor([example.label for example in examples])
    for frozen in (model.transformer.wte, model.transformer.wpe, model.transformer.h[0]):
        frozen.requires_grad_(False)
    loss = model(*padded(inputs), labels=labels).loss
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradient = torch.cat([one.flatten() for one in torch.autograd.grad(loss, trained)])

    settings = FinetuneSettings(method="prompt", freeze_layers=1, dropout=0)
    frozen = FeatureExtractor(
        Predictor(model, tokenizer, 200, Hardware("cpu", "fp32")), inputs, settings
    ).frozen_states()
    calls = []
    model.transformer.h[0].mlp.register_forward_hook(lambda *given: calls.append("frozen"))
    model.transformer.h[1].mlp.c_fc.register_forward_hook(lambda module, given, output: calls.append(len(output)))
    assert_same_update(model, TaskBatches(inputs, labels, 7, 0, 0.0, True, frozen), 10_000, loss, gradient)
    assert "frozen" not in calls and calls[0] <= sum(len(inputs.sequences(n)) for n in range(7))


@pytest.mark.parametrize("device", DEVICES)
def test_a_shared_prompt_has_the_plain_auxiliary_loss_and_gradient(device):
    model, examples, _ = task_of("entailment")
    model.config.prompt = ["Read: ", " and ", " is"]
    inputs = Inputs(examples, "entailment", TOKENIZER.with_prompt(*model.config.prompt), 200)
    labels = torch.tensor([example.label for example in examples])
    loss = model(*padded(inputs), labels=labels, lm_coef=0.5).loss
    batches = TaskBatches(inputs, labels, 7, 0, 0.5, True)
    assert_same_update(model, batches, 10_000, loss, gradient_of(loss, model), device)


@pytest.mark.parametrize("device", DEVICES)
def test_a_shared_prompt_with_fewer_heads_of_keys_has_the_plain_gradient(device):
    save_decoder("qwen2")
    stored = find_model("stock")
    config = stored.config_with(task_format="classification", id2label={0: "a", 1: "b"}, dropout=0.0, head_dropout=0.0)
    model = start_task_model(config, stored.weights(), range(320, 320), None, "stock")
    assert config.stock["num_key_value_heads"] < config.n_head
    examples = [Example(("the cat is good " * count,)) for count in (1, 9, 2, 3)]
    inputs = Inputs(examples, "classification", stored.tokenizer.with_prompt("the dog was bad: ", "", " is"), 128)
    labels = torch.tensor([0, 1, 1, 0])
    loss = model(*padded(inputs), labels=labels).loss
    model.transformer.lm_head = None  # which no label's loss reaches
    batches = TaskBatches(inputs, labels, 4, 0, 0.0, True)
    assert_same_update(model, batches, 10_000, loss, gradient_of(loss, model), device)


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=40), min_size=2, max_size=5), st.integers(1, 60))
def test_a_shared_start_is_packed_once_and_begins_every_row(texts, shared):
    sequences = [[9] * shared + text for text in texts]
    batch, paths = pack([merge([np.array(sequence)]) for sequence in sequences], shared)
    assert batch.tokens.tolist().count(9) == shared
    numbered, seen = batch.to_rows(torch.arange(1, len(batch.tokens) + 1)), {}
    for group, rows in zip(batch.groups[1:], numbered[1:], strict=True):
        for row, mask in zip(rows - 1, group.mask, strict=True):
            keys = torch.cat([torch.arange(group.shared), row])
            seen |= {int(query): keys[visible].tolist() for query, visible in zip(row, mask[0], strict=True)}
    for sequence, path in zip(sequences, paths, strict=True):
        assert batch.tokens[path].tolist() == sequence and seen[path[-1]] == path.tolist()


def test_the_fitted_head_is_honest_about_rows_that_it_has_not_seen():
    torch.manual_seed(0)
    labels, centres = torch.arange(4300) % 3, 0.25 * torch.randn(3, 40)
    vectors = 5 + centres[labels] + torch.randn(4300, 40)
    head = classification_head(vectors[:300], labels[:300], torch.zeros(3, 40)) / INITIAL_LOGIT_SCALE
    probabilities = (vectors[300:] @ head.T).softmax(1)
    confidence, guess = probabilities.max(dim=1)
    accuracy = (guess == labels[300:]).float().mean()
    assert 0.6 < accuracy < 0.9 and abs(confidence.mean() - accuracy) < 0.06


def test_another_model_of_the_same_shape_keeps_all_its_layers(as_if_large):
    Path("stock").rename("other")
    run(*as_if_large[:3], "--model", "other", "--steps", 1)
    assert json.loads(Path("runs/a/config.json").read_text())["n_layer"] == 4


def test_the_default_holds_whole_weights_and_exports_with_the_same_answers(as_if_large):
    result = run_json(
        *as_if_large, "--dev", write_task("b.csv", "classification", 8, 1), "--steps", 3, *sets(ngrams="false")
    )
    assert result["method"] == "prompt" and result["trainable_parameters"] < 0.2 * result["parameters"]
    assert json.loads(Path("runs/a/config.json").read_text())["n_layer"] == 3
    Path("stock").rename("gone")
    run("export", "runs/a", "--out", "export")
    texts = [row["text"] for row in read_rows("b.csv")]
    scored = pytest.approx([row["confidence"] for row in read_lines("runs/a/scores-dev.jsonl")], abs=1e-4)
    assert [one["score"] for one in hf.pipeline("text-classification", model="export")(texts, batch_size=4)] == scored
    model, tokenizer = (
        hf.AutoModelForSequenceClassification.from_pretrained("runs/a"),
        hf.AutoTokenizer.from_pretrained("runs/a"),
    )
    assert model(**tokenizer(texts, padding=True, return_tensors="pt")).logits.softmax(1).amax(1).tolist() == scored


@pytest.mark.parametrize("folds", [[], ["--folds", 2]], ids=["dev", "folds"])
def test_it_resumes_exactly_from_its_folder_alone_and_is_usable_meanwhile(as_if_large, folds, monkeypatch):
    command = [*as_if_large, "--steps", 4, *folds]
    unbroken = run_json(*command, "--out", "unbroken")
    with monkeypatch.context() as patch:
        stop_at(patch, 2)
        run(*command, "--out", "stopped", status=130)
        assert "at step 2" in run("predict", "stopped", "a.csv").stderr
        if folds:
            in_the_first_fold = run("resume", "stopped", status=130).stderr
            assert in_the_first_fold.endswith("gptcli resume stopped\n")
    Path("elsewhere").mkdir()
    os.chdir("elsewhere")
    resumed = run_json("resume", "../stopped")
    assert weights_of("../stopped") == weights_of("../unbroken") and resumed["metrics"] == unbroken["metrics"]
    assert read_lines("../stopped/scores-dev.jsonl") == read_lines("../unbroken/scores-dev.jsonl")


@pytest.mark.parametrize("kind", [*KINDS, "multi-label"])
def test_every_kind_of_file_is_learnt_by_default_from_few_rows(kind, pretrained):
    rows = task_rows("entailment" if kind == "multi-label" else kind, 160)
    flags = ["--model", pretrained, "--dev", "dev.csv"]
    if kind == "multi-label":
        rows = [{"text": row["premise"], "label": "good" if row["label"] != "no" else "bad;sad"} for row in rows]
        flags.append("--multi-label")
    write_rows("dev.csv", rows[100:])
    command = ["finetune", "--train", write_rows("a.csv", rows[:100]), *flags]
    default, paper = run_json(*command), run_json(*command, "--method", "paper", "--out", "paper")
    metric = next(iter(default["metrics"]))
    assert default["method"] == "prompt" and default["metrics"][metric] >= max(paper["metrics"][metric], 0.7)


def test_folds_score_every_row_once_beside_the_bag_of_words(pretrained):
    command = ["finetune", "--train", write_task("a.csv", "classification", 31), "--model", pretrained, "--steps", 2]
    result = run_json(*command, "--folds", 3)
    assert (result["examples"], result["train_examples"], result["split"]) == (31, 31, "folds")
    assert result["interval"] and result["bag_of_words"] and result["auc"] is not None
    parts = [json.loads(Path(f"runs/a/folds/{fold}/run.json").read_text())["result"] for fold in (1, 2, 3)]
    assert sum(part["examples"] for part in parts) == 31 == parts[0]["examples"] + parts[0]["train_examples"]
    for key in ("metrics", "bag_of_words"):
        assert result[key]["accuracy"] == pytest.approx(sum(p[key]["accuracy"] * p["examples"] for p in parts) / 31)
    assert "--dev" in error_of(*command, "--folds", 3, "--dev", "a.csv", "--out", "other")


def test_the_first_pass_is_saved_and_shared_with_the_folds(as_if_large, monkeypatch):
    command = [*as_if_large, "--steps", 2, "--folds", 2]
    run(*command, "--out", "unbroken")
    monkeypatch.setattr("gptcli.classifier.features._EXAMPLES_PER_FILE", 25)
    compute, chunks = FeatureExtractor._compute, []

    def stop_in_the_second_chunk(self, chunk, part):
        chunks.extend([len(chunk)] * (len(chunk) > 2))  # but not the two labels' names
        if chunks == [25, 15]:
            raise KeyboardInterrupt
        return compute(self, chunk, part)

    monkeypatch.setattr(FeatureExtractor, "_compute", stop_in_the_second_chunk)
    run(*command, "--out", "stopped", status=130)
    run("resume", "stopped")
    assert chunks == [25, 15, 15] and not Path("stopped/checkpoints").exists()
    one, other = (
        [row["confidence"] for row in read_lines(f"{out}/scores-dev.jsonl")] for out in ("stopped", "unbroken")
    )
    assert one == pytest.approx(other, abs=1e-3)


def test_frozen_layers_are_not_cached_without_free_memory_and_features_pickle_small(monkeypatch):
    model, examples, _ = task_of("classification")
    tokenizer = TOKENIZER.with_prompt("Read: ", "", " is")
    model.config.prompt = ["Read: ", "", " is"]
    given = (
        Predictor(model, tokenizer, 200, Hardware("cpu", "fp32")),
        Inputs(examples, "classification", tokenizer, 200),
    )
    settings = FinetuneSettings(method="prompt", freeze_layers=1, dropout=0)
    extractor = FeatureExtractor(*given, settings)
    assert extractor.frozen_states() and all(
        one.untyped_storage().nbytes() == one.nbytes for one in extractor.vectors()
    )
    monkeypatch.setattr("gptcli.classifier.features.available_bytes", lambda device: 1000)
    assert FeatureExtractor(*given, settings).frozen_states() is None


def test_a_classifier_without_its_top_layers_is_no_language_model(as_if_large, corpus):
    run(*as_if_large, "--steps", 1)
    run("finetune", "--train", write_task("b.csv", "classification", 20, 1), "--model", "runs/a", "--steps", 1)
    for model in ("runs/a", "runs/b"):
        commands = [
            ["eval", model, "--text", corpus],
            ["generate", model, "the"],
            ["pretrain", corpus, "--model", model],
        ]
        for command in [*commands, ["export", model, "--language-model", "--out", "lm"]]:
            assert "without the top layers" in error_of(*command)


def test_ngrams_are_blended_in_where_the_model_cannot_read_the_language(as_if_large):
    def rows(numbers):
        words = ["счёт оплата", "курьер посылка", "пароль вход"]
        return [{"text": f"{nonsense(n, 2)} {words[n % 3]} {nonsense(-n, 3)}", "label": "xyz"[n % 3]} for n in numbers]

    command = [*as_if_large, "--steps", 1, "--dev", write_rows("dev.csv", rows(range(60, 90)))]
    write_rows("a.csv", rows(range(60)))
    blended, alone = run_json(*command), run_json(*command, *sets(ngrams="false"), "--out", "alone")
    assert blended["blends_ngrams"] and blended["metrics"]["accuracy"] == 1 > alone["metrics"]["accuracy"]
    run("predict", "runs/a", "dev.csv", "--out", "out.jsonl", "--precision", "fp32")
    scored = [row["confidence"] for row in read_lines("runs/a/scores-dev.jsonl")]
    assert [row["confidence"] for row in read_lines("out.jsonl")] == pytest.approx(scored, abs=1e-5)
    more = write_rows("more.csv", rows(range(90, 120)))
    assert run_json("finetune", "--train", more, "--model", "runs/a", "--steps", 1)["blends_ngrams"]
    Path("runs/a/ngrams.npz").unlink()
    assert "ngrams.npz is damaged or missing" in error_of("predict", "runs/a", "dev.csv")


def test_a_dry_run_shows_the_inputs_and_writes_nothing(pretrained):
    command = ["finetune", "--train", write_task("a.csv", "classification", 20), "--model", pretrained, "--dry-run"]
    plan = run_json(*command, *sets(prompt="so {text} is"))
    assert plan["shown"][0]["input"] == f"so {read_rows('a.csv')[0]['text']} is" and plan["estimated_seconds"] > 0
    assert sum(plan["class_counts"].values()) == plan["train_examples"] == 18 and not Path("runs").exists()
    assert "<|extract|>" in run(*command, "--method", "paper").stdout
    assert "needs {text}" in error_of(*command, *sets(prompt="no place")) + error_of(*command, *sets(prompt="{text}"))
    assert "--method prompt" in error_of(*command, "--method", "paper", *sets(prompt="{text}."))


def test_resume_goes_on_with_a_pretraining_and_refuses_other_folders(corpus, pretrained, monkeypatch):
    command = ["pretrain", corpus, *MICRO, "--steps", 4, "--tokenizer", pretrained]
    run(*command, "--out", "unbroken")
    with monkeypatch.context() as patch:
        stop_at(patch, 2)
        run(*command, "--out", "stopped", status=130)
    assert "Resuming from step 2 " in run("resume", "stopped").stderr and weights_of("stopped") == weights_of(
        "unbroken"
    )
    assert "already finished" in run("resume", "stopped").stderr
    assert "is not the folder" in error_of("resume", ".")


def test_centroids_from_cached_frozen_layers_are_the_plain_mean_vectors():
    model, examples, _ = task_of("entailment")
    model.config.prompt = ["Read: ", " and ", " is"]
    tokenizer = TOKENIZER.with_prompt(*model.config.prompt)
    inputs, labels = Inputs(examples, "entailment", tokenizer, 200), torch.tensor([one.label for one in examples])
    predictor = Predictor(model.eval(), tokenizer, 200, Hardware("cpu", "fp32"))
    features = FeatureExtractor(predictor, inputs, FinetuneSettings(method="prompt", freeze_layers=1, dropout=0))
    assert features.frozen_states()
    batches, vectors = TaskBatches(inputs, labels, 7, 0, 0.0, True, features.frozen_states()), features.vectors()
    plain = torch.stack([torch.cat(vectors)[labels == label].mean(dim=0) for label in labels.unique()])
    torch.testing.assert_close(class_centroids(find_task("snli"), predictor, batches), plain)
