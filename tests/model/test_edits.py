"""The code that is read is the code that trains: a student's edit changes the weights, or stops the run."""

import inspect
import json
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from gptcli.data.tasks.examples import Example
from gptcli.model import GptcliConfig, GptcliForCausalLM, backbone, objectives, transformer
from gptcli.model.fast.packing import merge, pack
from gptcli.model.heads import TaskModel, task_model_class
from gptcli.scoring.predictions import Predictor
from gptcli.system.hardware import Hardware
from gptcli.training import agreement
from tests.model.test_flat_batches import TOKENIZER
from tests.support import MICRO, error_of, read_lines, run, run_json, sets, stop_at, weights_of, write_task

SHAPE = {"vocab_size": TOKENIZER.size, "n_positions": 32, "n_embd": 16, "n_layer": 2, "n_head": 2}
MEAN = "(hidden[indices] * (indices >= 0)[..., None]).sum(2) / (indices >= 0).sum(2, keepdim=True)"
EDITS = {
    "no residual": (transformer.Block, "forward", "self.ln_2(x + self.drop(", "self.ln_2(self.drop("),
    "no positions": (transformer.Transformer, "decode", "embeddings + self.wpe(positions)", "embeddings"),
    "mean pooling": (TaskModel, "pool", "hidden[indices.amax(dim=-1)]", MEAN),
}
FORMULAS = {
    "no scale": (transformer, "attention", " / math.sqrt(keys.shape[-1])", ""),
    "summed L1": (objectives, "auxiliary_loss", " / predicted.clamp_min(1)", ""),
}


def edit(monkeypatch, owner, name, old, new):
    """Change a function's source, as an editor would."""
    function = inspect.unwrap(getattr(owner, name))
    source, found = textwrap.dedent(inspect.getsource(function)), {}
    assert old in source
    exec(source.replace(old, new), function.__globals__, found)
    monkeypatch.setattr(owner, name, found[name])


@pytest.fixture
def finetune(pretrained):
    file = write_task("a.csv", "classification", 20)
    return ["finetune", "--train", file, "--model", pretrained, "--steps", 2, "--method", "paper"]


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_to_the_model_changes_the_weights(name, finetune, monkeypatch):
    run(*finetune, "--out", "before")
    edit(monkeypatch, *EDITS[name])
    run(*finetune, "--out", "after")
    assert weights_of("before") != weights_of("after")


@pytest.mark.parametrize("name", FORMULAS)
def test_an_edit_to_a_formula_stops_the_run_and_then_trains_without_kernels(name, finetune, monkeypatch):
    run(*finetune, *sets(kernels=False), "--out", "before")
    edit(monkeypatch, *FORMULAS[name])
    message = error_of(*finetune, "--out", "stopped")
    assert "code has been changed" in message and "kernels=false" in message and not Path("stopped").exists()
    run(*finetune, *sets(kernels=False), "--out", "after")
    assert weights_of("before") != weights_of("after")


@pytest.mark.parametrize("kind", ["pretrain", "multiple-choice"])
def test_the_formulas_train_as_the_kernels_do(kind, corpus, pretrained):
    command = ["pretrain", corpus, *MICRO]
    if kind != "pretrain":
        command = ["finetune", "--train", write_task("a.csv", kind, 20), "--model", pretrained, *sets(head_dropout=0)]
    for kernels in (True, False):
        flags = sets(kernels=kernels, dropout=0, micro_batch_tokens=150, precision="fp32")
        run(*command, "--steps", 3, *flags, "--out", kernels)
    for fast, plain in zip(read_lines("True/metrics.jsonl"), read_lines("False/metrics.jsonl"), strict=True):
        assert (fast["loss"], fast["grad_norm"]) == pytest.approx((plain["loss"], plain["grad_norm"]), rel=1e-4)


def test_hooks_on_a_block_fire_in_training(finetune):
    graphs = []
    hook = torch.nn.modules.module.register_module_forward_hook(
        lambda module, _, output: graphs.append(output.shape[-1]) if is_trained_block(module) else None
    )
    with hook:
        run(*finetune)
    assert graphs.count(48) == 2 * 2  # the run's two blocks, in each update


def is_trained_block(module):
    return isinstance(module, transformer.Block) and module.training


def test_output_attentions_gives_each_layers_weights():
    weights = GptcliForCausalLM(GptcliConfig(**SHAPE)).eval()(torch.arange(5)[None], output_attentions=True).attentions
    assert [layer.shape for layer in weights] == [(1, 2, 5, 5)] * 2
    assert torch.allclose(weights[1].sum(-1), torch.ones(1, 2, 5)) and not weights[1].triu(1).any()


def test_a_new_backbone_answers_multiple_choice_rightly(monkeypatch):
    monkeypatch.setattr(backbone, "_BACKBONES", {})

    class RunningMean(backbone.GptcliModel):
        kind = "transformer"

        def __init__(self, config):
            super().__init__(config)
            self.wte = torch.nn.Embedding(config.vocab_size, config.n_embd)

        def hidden_states(self, embeddings, attention_mask, position_ids, cache):
            return [embeddings.cumsum(1)]

    config = GptcliConfig(**SHAPE, task_format="multiple-choice", initializer_range=0.5)
    model, example = task_model_class(config)(config).eval(), Example(("story",), ("ab", "cd"))
    found = Predictor(model, TOKENIZER, 32, Hardware("cpu", "fp32"))([example]).answers[0].probabilities
    ids = torch.tensor(
        [agreement.Inputs([example], "multiple-choice", TOKENIZER, 32).sequences(0)[n].tolist() for n in (0, 1)]
    )
    assert found == pytest.approx(model(ids[None]).logits.softmax(-1)[0].tolist(), abs=1e-5)
    with pytest.raises(ValueError, match="share a prefix"):
        model.transformer.flat_hidden_states(pack([merge([np.array([1, 2]), np.array([1, 3])])])[0])


def test_results_of_other_code_are_named_and_stay_valid(finetune, monkeypatch):
    run(*finetune, "--out", "finished")
    with monkeypatch.context() as patch:
        stop_at(patch, 1)
        run(*finetune, "--out", "stopped", status=130)
    assert "ther code" not in run(*finetune, "--out", "finished").stderr
    monkeypatch.setattr("gptcli.runs.record.code_digest", lambda: "edited")
    said = run(*finetune, "--out", "finished").stderr
    assert "already finished" in said and "Other code made it" in said and "--overwrite" in said
    said = run(*finetune, "--out", "stopped").stderr
    assert "begun by other code" in said and "Resuming from step 1" in said


def test_a_resume_refuses_a_checkpoint_of_another_model(finetune, monkeypatch):
    with monkeypatch.context() as patch:
        stop_at(patch, 1)
        run(*finetune, status=130)
    own = TaskModel.own_weights
    monkeypatch.setattr(TaskModel, "own_weights", lambda self: own(self) | {"gate.weight": torch.ones(1)})
    assert "gate.weight differs" in error_of(*finetune)


@pytest.mark.parametrize(
    "setting",
    [
        {"activation": "squared-relu"},
        {"positions": "rotary"},
        {"positions": "none"},
        {"ffn_width": 20},
        {"tie_embeddings": False},
    ],
    ids=str,
)
def test_each_architecture_setting_changes_the_model_and_travels_with_it(setting, corpus):
    pretrain = ["pretrain", corpus, *MICRO, "--steps", 2, "--precision", "fp32"]
    result = run_json(*pretrain, *sets(**setting), "--out", "lm")
    assert result["val_loss"] != run_json(*pretrain, "--out", "plain")["val_loss"]
    again = run_json("pretrain", corpus, "--preset", "tiny", "--model", "lm", "--steps", 1, "--precision", "fp32")
    assert again["start_val_loss"] == pytest.approx(result["val_loss"], abs=1e-6)
    run("finetune", "--train", write_task("a.csv", "classification", 12), "--model", "lm", "--steps", 1)
    model, prompt = GptcliForCausalLM.from_pretrained("lm"), torch.tensor([[5, 6, 7]])
    cached, plain = (model.generate(prompt, max_new_tokens=4, use_cache=use) for use in (True, False))
    assert torch.equal(cached, plain)
    assert "not of lstm" in error_of(*pretrain, *sets(**setting, backbone="lstm"))


def test_rotary_positions_see_only_distances():
    model = GptcliForCausalLM(GptcliConfig(**SHAPE, positions="rotary", initializer_range=0.3)).eval()
    ids, indices = torch.tensor([[5, 6, 7, 8]]), torch.arange(4)[None]
    logits = [model(ids, position_ids=positions).logits for positions in (indices, indices + 9, 2 * indices)]
    assert torch.allclose(logits[0], logits[1], atol=1e-4) and not torch.allclose(logits[0], logits[2], atol=1e-2)


def test_mean_pooling_is_the_mean_of_a_sequences_own_tokens():
    config = GptcliConfig(**SHAPE, pooling="mean")
    model, ids = task_model_class(config)(config).eval(), torch.tensor([[5, 6, 7, 0]])
    expected = model.score(model.transformer(ids[:, :3]).last_hidden_state.mean(1))
    torch.testing.assert_close(model(ids, ids > 0).logits, expected)


@pytest.mark.parametrize(("layers", "moved"), [(1, {"h.1", "score"}), (2, {"score"})])
def test_frozen_layers_stay_as_they_were(layers, moved, finetune, pretrained):
    run(*finetune, *sets(freeze_layers=layers), "--lr", 1e-12, "--out", "start")
    run(*finetune, *sets(freeze_layers=layers), "--out", "end")
    start, end = load_file("start/model.safetensors"), load_file("end/model.safetensors")
    changed = {key.removeprefix("transformer.") for key in start if not torch.equal(start[key], end[key])}
    assert {key[:3] if key.startswith("h.") else key.split(".")[0] for key in changed} == moved
    assert "has 2 layers" in error_of(*finetune, *sets(freeze_layers=3))


def test_bits_per_byte_are_those_of_the_held_out_windows(pretrained):
    result, rows = (
        json.loads((pretrained / "run.json").read_text())["result"],
        read_lines(pretrained / "scores-held-out.jsonl"),
    )
    bits = result["val_loss"] * result["val_tokens"] / np.log(2)
    assert sum(row["bits"] for row in rows) == pytest.approx(bits)
    assert 1 < bits / result["bits_per_byte"] / result["val_tokens"] < 6  # bytes to a token
