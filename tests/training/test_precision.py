"""A low precision is compared with fp32 first. The unsuited model is like pythia, whose attention scores are huge."""

import json
from pathlib import Path

import pytest
import torch

from gptcli.model.fast.attention import _BandedAttention
from tests.model.test_decoders import TEXT, TOKENIZER, save_decoder
from tests.support import read_lines, run, run_json, stop_at, weights_of, write_task


@pytest.fixture(autouse=True)
def _a_cpu_that_claims_bf16(monkeypatch):
    monkeypatch.setattr("gptcli.system.hardware.cpu_has_bf16", lambda: True)


@pytest.fixture
def unsuited():
    model = save_decoder("qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e30})
    for layer in model.model.layers:
        layer.self_attn.k_proj.bias.data.view(2, 8)[:, 3] = 3000  # the same for every key, until rounding
    model.save_pretrained("unsuited")
    TOKENIZER.save(Path("unsuited"), 128)
    return "unsuited"


def finetune(model):
    file = write_task("a.csv", "classification", 12)
    return ["finetune", "--train", file, "--model", model, "--steps", 3, "--method", "paper"]


def precision_of(folder):
    return json.loads(Path(folder, "run.json").read_text())["hardware"]["precision"]


def test_auto_trains_an_unsuited_model_in_fp32_and_a_resume_keeps_that(unsuited, monkeypatch):
    run(*finetune(unsuited), "--precision", "fp32", "--out", "exact")
    with monkeypatch.context() as patch:
        stop_at(patch, 1)
        assert "Using fp32, as bf16 does not suit" in run(*finetune(unsuited), "--out", "auto", status=130).stderr
    monkeypatch.setattr("gptcli.scoring.precision._disagreement", lambda *given: None)
    run(*finetune(unsuited), "--out", "auto")
    assert precision_of("auto") == "fp32" and weights_of("auto") == weights_of("exact")


def test_a_named_precision_is_kept_with_one_warning(unsuited):
    assert run(*finetune(unsuited), "--precision", "bf16").stderr.count("Warning: bf16 does not suit") == 1
    assert precision_of("runs/a") == "bf16"


@pytest.mark.parametrize("flags", [[], ["--method", "prompt", "--lora", 2, "--set", "freeze_layers=0"]])
def test_a_wrong_gradient_is_enough(flags, pretrained, monkeypatch):
    backward = _BandedAttention.backward
    wrong_in_bf16 = lambda ctx, grad: backward(ctx, grad if grad.dtype == torch.float32 else -9 * grad)  # noqa: E731
    monkeypatch.setattr(_BandedAttention, "backward", wrong_in_bf16)
    assert "its gradient has a cosine of" in run(*finetune(pretrained), *flags).stderr


def test_scoring_and_sampling_fall_back_too(unsuited):
    Path("text.txt").write_text(TEXT)
    for command in (["eval", unsuited, "--text", "text.txt"], ["generate", unsuited, "the", "--seed", 0]):
        auto, exact, rounded = (run_json(*command, "--precision", name) for name in ("auto", "fp32", "bf16"))
        assert auto == exact != rounded


def test_the_comparison_changes_nothing_for_a_suited_model(pretrained, monkeypatch):
    assert "suit" not in run(*finetune(pretrained), "--out", "compared").stderr
    monkeypatch.setattr("gptcli.scoring.precision._disagreement", lambda *given: None)
    run(*finetune(pretrained), "--out", "trusted")
    assert precision_of("compared") == "bf16" and weights_of("compared") == weights_of("trusted")


def test_a_head_starts_near_chance_on_huge_hidden_states():
    model = save_decoder("llama")
    model.model.norm.weight.data *= 500
    model.save_pretrained("huge")
    TOKENIZER.save(Path("huge"), 128)
    run(*finetune("huge"), "--precision", "fp32")
    assert read_lines("runs/a/metrics.jsonl")[0]["task_loss"] < 1


@pytest.mark.parametrize("method", ["paper", "prompt"])
def test_an_opt_with_narrow_embeddings_is_fine_tuned(method):
    save_decoder("opt", ffn_dim=48, word_embed_proj_dim=16)
    run(*finetune("stock"), "--method", method, "--precision", "fp32")
    assert run_json("eval", "runs/a", "--split", "train")["examples"] == 10
