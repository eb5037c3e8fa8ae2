"""Stock decoders on tiny random weights, each against its own plain `forward`. LoRA, and the preset auto."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from gptcli.data.batching import MicroBatcher
from gptcli.data.corpus.batches import TextBatches
from gptcli.data.tokenizer import Tokenizer
from gptcli.model import GptcliForCausalLM, stock_decoder
from gptcli.model.fast import elementwise
from gptcli.model.weights.decoder_config import FLAT_FAMILIES
from gptcli.model.weights.transfer import assemble
from gptcli.runs.models import find_model
from gptcli.settings import Execution, PretrainSettings, Training
from gptcli.system.hardware import Hardware
from gptcli.training.agreement import loss_and_gradient
from gptcli.training.loop import open_trainer
from gptcli.training.sizing import choose_size
from tests.support import MICRO, error_of, prose, read_lines, read_rows, run, run_json, sets, write_task

TEXT = "the cat is kind. the mill was very grim. " * 3
TOKENIZER = Tokenizer.learn([prose(20)], 280)
SHAPE = {"vocab_size": 320, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}  # a padded vocabulary
SHAPE |= {"num_attention_heads": 4, "max_position_embeddings": 128, "initializer_range": 0.2, "pad_token_id": None}
SPECIAL = {"gpt_neox": {}, "phi": {}, "gemma": {"head_dim": 16, "num_key_value_heads": 1}}


def save_decoder(family, dtype=torch.float32, **changes):
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(family, **SHAPE | SPECIAL.get(family, {"num_key_value_heads": 2}) | changes)
    model = hf.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():  # so that biases and gains count too
            parameter.add_(0.1 * torch.randn_like(parameter))
    model.to(dtype).save_pretrained("stock", max_shard_size="40KB")
    TOKENIZER.save(Path("stock"), 128)
    return hf.AutoModelForCausalLM.from_pretrained("stock", dtype=torch.float32)


def assert_same_perplexity(theirs):
    Path("text.txt").write_text(TEXT)
    ids = torch.tensor(TOKENIZER.encode([TEXT]))
    loss = run_json("eval", "stock", "--text", "text.txt", "--precision", "fp32")["metrics"]["loss"]
    assert loss == pytest.approx(theirs(ids, labels=ids).loss.item(), abs=1e-4)


def assert_same_sample(theirs, length=6):
    prompt, unused = torch.tensor(TOKENIZER.encode(["the cat"])), list(range(TOKENIZER.size, 320))
    expected = theirs.generate(prompt, max_new_tokens=length, suppress_tokens=unused, eos_token_id=None)
    greedy = ["--temperature", 0, "--max-new-tokens", length, "--precision", "fp32"]
    assert run_json("generate", "stock", "the cat", *greedy)["text"] == TOKENIZER.decode(expected[0].tolist())


@pytest.mark.parametrize("family", FLAT_FAMILIES)
def test_each_family_runs_flat_with_its_stock_loss_gradient_and_samples(family):
    theirs = save_decoder(family, torch.bfloat16)
    assert_same_perplexity(theirs)
    ours, ids = find_model("stock").language_model(dropout=0.0), np.random.default_rng(0).integers(280, size=3000)
    assert ours.transformer.attends_flat
    batches = TextBatches(ids, 40, 0.01, 3, 0)
    windows = torch.tensor(np.stack([ids[start : start + 41] for start in batches.starts(0)]))
    theirs(windows, labels=windows).loss.backward()
    execution = Execution(micro_batch_tokens=80)
    with open_trainer(ours, batches, Training(clip_norm=1e9), Hardware("cpu", "fp32"), execution) as trainer:
        trainer.update(0, lr_factor=0.0)
        for mine, stock in zip(ours.parameters(), theirs.parameters(), strict=True):
            torch.testing.assert_close(mine.grad, stock.grad, atol=1e-5, rtol=1e-3)
    assert_same_sample(theirs)


PADDED = {
    "mistral": {"sliding_window": 12},
    "qwen2": {"sliding_window": 12, "use_sliding_window": True, "max_window_layers": 0},
    "granite": {"logits_scaling": 4.0},
    "cohere": {"logit_scale": 0.25},
    "mpt": {"max_seq_len": 128, "attn_config": {"clip_qkv": 0.5}},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16, "tie_word_embeddings": False},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},  # its state is more than a cache
}


@pytest.mark.parametrize("family", PADDED)
def test_other_families_run_padded_with_their_stock_loss_and_samples(family):
    theirs = save_decoder(family, **PADDED[family])
    assert_same_perplexity(theirs)
    assert_same_sample(theirs, length=20)  # beyond the window
    backbone = find_model("stock").language_model().transformer
    assert not backbone.can_share_prefixes and backbone.has_cache == (family != "lfm2")


def test_a_flat_path_that_differs_is_not_used(monkeypatch):
    theirs, attend = save_decoder("llama"), stock_decoder.flat_attention
    monkeypatch.setattr(stock_decoder, "flat_attention", lambda *given: 2 * attend(*given))
    assert_same_perplexity(theirs)


@pytest.mark.parametrize(
    ("family", "changes"), [("granite", {"logits_scaling": 4.0}), ("gemma", {"use_bidirectional_attention": True})]
)
def test_a_model_that_would_be_answered_wrongly_is_refused(family, changes, monkeypatch):
    monkeypatch.setattr(stock_decoder, "logit_scale", lambda stock: 1)
    save_decoder(family, **changes)
    assert "gptcli does not follow" in error_of("generate", "stock", "the")


@pytest.mark.parametrize("lora", [[], ["--lora", 2]], ids=["full", "lora"])
@pytest.mark.parametrize("family", ["gemma", "gpt_neox", "qwen2"])
def test_a_fine_tuned_decoder_predicts_as_it_scored_and_as_its_export_does(family, lora):
    save_decoder(family, vocab_size=TOKENIZER.size)
    files = [
        "--train",
        write_task("a.csv", "classification", 12),
        "--dev",
        write_task("b.csv", "classification", 12, 1),
        "--precision",
        "fp32",
    ]
    run("finetune", *files, "--model", "stock", *lora, "--steps", 3, "--lr", 1e-3, "--gradient-checkpointing")
    run("predict", "runs/a", "b.csv", "--out", "out.jsonl", "--precision", "fp32")
    run("export", "runs/a", "--out", "export")
    texts = [row["text"] for row in read_rows("b.csv")]
    stock = hf.pipeline("text-classification", model="export")(texts, batch_size=4)
    scored = pytest.approx([row["confidence"] for row in read_lines("runs/a/scores-dev.jsonl")], abs=1e-4)
    assert [row["confidence"] for row in read_lines("out.jsonl")] == scored
    assert [one["score"] for one in stock] == scored


def test_a_decoder_is_pretrained_further_exported_and_studied(corpus, published):
    save_decoder("phi")
    run("pretrain", corpus, "--model", "stock", "--steps", 2, "--batch-size", 2)
    assert run_json("export", "runs/pretrain", "--out", "export")["architecture"] == "PhiForCausalLM"
    torch.testing.assert_close(find_model("export").weights(), find_model("runs/pretrain").weights())
    study = ["ablate", "figure2-left", "--model", "export", "--data", published, "--tasks", "race", "--steps", 1]
    assert [cell["status"] for cell in run_json(*study)["cells"]] == ["done"] * 6
    assert run_json("eval", "export", "--zero-shot", "--task", "race", "--data", published)["examples"]


@pytest.mark.parametrize("family", ["llama", "opt"])
def test_only_the_first_layers_are_transferred(family):
    save_decoder(family, **{"ffn_dim": 48, "word_embed_proj_dim": 32} if family == "opt" else {})
    flags = ["--model", "stock", "--transfer-layers", 1, "--steps", 1, "--lr", 1e-12]
    run("finetune", "--train", write_task("a.csv", "classification", 12), *flags)
    before, after = find_model("stock").weights(), find_model("runs/a").weights()
    assert [torch.allclose(before[key], after[key]) for key in before if "q_proj.weight" in key] == [True, False]


@pytest.mark.parametrize("kept", [1, 3])
def test_gpt_neo_keeps_its_first_layers_with_their_kinds_of_attention(kept):
    save_decoder("gpt_neo", num_hidden_layers=4, attention_types=[[["global", "local"], 2]], window_size=3)
    flags = ["--model", "stock", *sets(keep_layers=kept), "--steps", 1, "--lr", 1e-12]
    run("finetune", "--train", write_task("a.csv", "classification", 12), *flags)
    ids, whole = torch.arange(9)[None], find_model("stock").language_model().transformer
    expected = whole.decoder.ln_f(whole(ids, output_hidden_states=True).hidden_states[kept])
    torch.testing.assert_close(find_model("runs/a").task_model().transformer(ids).last_hidden_state, expected)


def test_predict_gives_the_same_from_mapped_weights_as_from_copied_ones():
    save_decoder("llama")
    run("finetune", "--train", write_task("a.csv", "classification", 12), "--model", "stock", "--steps", 1)
    Path("new.csv").write_text("text\nthe cat is good\n")
    mapped, copied = (run_json("predict", "runs/a", *given) for given in (["--text", "the cat is good"], ["new.csv"]))
    assert mapped["predictions"] == [pytest.approx(row, abs=1e-6) for row in copied["predictions"]]


def test_lora_learns_and_stores_only_what_it_trained(pretrained):
    shutil.copytree(pretrained, "base")
    command = ["finetune", "--train", write_task("a.csv", "classification", 200), "--model", "base", "--lora", 4]
    result = run_json(*command, "--lr", 4e-3, "--batch-size", 16, "--epochs", 12)
    stored = sum(tensor.numel() for tensor in load_file("runs/a/adapter.safetensors").values())
    assert result["metrics"]["accuracy"] > 0.9 and stored == result["trainable_parameters"] < 0.1 * result["parameters"]
    assert not Path("runs/a/model.safetensors").exists()
    Path("base").rename("moved")
    assert "needs its base model" in error_of("eval", "runs/a")
    run("pretrain", "a.csv", *MICRO, "--steps", 1, "--tokenizer", "moved", "--out", "base")
    assert "has changed since" in error_of("eval", "runs/a")


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation", "experts_implementation"])
def test_a_config_cannot_name_code_to_fetch(key, classifier):
    save_decoder("llama")
    run("finetune", "--train", write_task("a.csv", "classification", 12), "--model", "stock", "--steps", 1)
    for folder in ("stock", "runs/a", shutil.copytree(classifier, "own")):
        config = json.loads(Path(folder, "config.json").read_text())
        for values in filter(None, [config, config.get("stock")]):
            values[key] = "someone/some-kernel"
        Path(folder, "config.json").write_text(json.dumps(config))
        configs = [
            module.config for module in find_model(folder).language_model().modules() if hasattr(module, "config")
        ]
        assert all("someone/some-kernel" not in vars(one).values() for one in configs)


def test_a_model_too_large_is_refused_before_its_weights_are_looked_for():
    Path("huge").mkdir()
    shape = {"model_type": "llama", "hidden_size": 65536, "intermediate_size": 2**18, "num_hidden_layers": 60}
    Path("huge/config.json").write_text(json.dumps(shape))
    assert "GB here" in error_of("generate", "huge", "the")


def test_auto_fits_the_size_to_the_speed_and_a_resume_keeps_it(corpus, monkeypatch):
    monkeypatch.setattr("gptcli.training.cost.time_an_update", lambda updates, patience_seconds: 1e-3)
    monkeypatch.setattr("gptcli.training.run.time_an_update", lambda updates, patience_seconds: 1.0)
    command = ["pretrain", corpus, "--preset", "auto", "--minutes", 0.5, *sets(batch_size=8)]
    said = run(*command).stderr
    assert "width=64" in said and "batch_size=8" in said and "dropout=0.1" in said  # so little text is seen many times
    monkeypatch.setattr("gptcli.training.cost.time_an_update", None)
    result = run_json(*command)
    assert result["steps"] == 30 and result["val_loss"] < result["unigram_loss"] - 1
    assert run_json("export", "runs/pretrain", "--out", "export")["architecture"] == "NanoChatForCausalLM"


@pytest.mark.parametrize(("minutes", "width"), [(0.1, 64), (2.5, 96), (60, 192)])
def test_more_time_buys_a_larger_model(minutes, width):
    chosen = choose_size(PretrainSettings(minutes=minutes), 10**9, lambda trial: 2e8 / trial.width**2)
    assert (chosen["width"], chosen["dropout"]) == (width, 0)


@pytest.mark.parametrize("family", ["llama", "phi"])
def test_a_decoder_trains_in_bf16_as_in_fp32(family):
    save_decoder(family)
    command = [
        "finetune",
        "--train",
        write_task("a.csv", "multiple-choice", 12),
        "--dev",
        write_task("b.csv", "multiple-choice", 12, 1),
        "--model",
        "stock",
    ]
    command += ["--lora", 2, "--steps", 2, *sets(dropout=0, head_dropout=0)]
    exact, rounded = (run_json(*command, "--precision", name, "--out", name)["train_loss"] for name in ("fp32", "bf16"))
    assert exact != rounded == pytest.approx(exact, rel=0.02)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 0.03)])
@pytest.mark.parametrize("family", elementwise._ROTATION_SIGNS)
def test_the_elementwise_kernels_run_and_match_the_librarys_own_code(family, precision, tolerance, monkeypatch):
    save_decoder(family)
    model = find_model("stock").language_model(dropout=0.0).train()
    (batch,) = TextBatches(np.arange(3000) * 7 % 280, 40, 0.01, 3, 0).micro_batches(0, MicroBatcher(1000))

    def measure():
        with torch.profiler.profile() as profile:
            results = loss_and_gradient(model, batch, Hardware("cpu", precision))
        return results, {event.name for event in profile.events()}

    actual, operations = measure()
    kernels = {"_RMSNorm", "_Rotation", "_SquaredReLU" if family == "nanochat" else "_SwiGLU"}
    assert kernels <= operations
    monkeypatch.setattr(elementwise, "_ROTATION_SIGNS", {})
    expected, operations = measure()
    assert not kernels & operations
    for one, other in zip(actual, expected, strict=True):
        assert (one - other).norm() <= tolerance * other.norm()


@pytest.mark.parametrize("name", ["stock", "runs/a"])
def test_a_loaded_model_outlasts_its_file_being_written_over(name):
    save_decoder("llama")
    run("finetune", "--train", write_task("a.csv", "classification", 12), "--model", "stock", "--steps", 1)
    model = find_model(name).language_model()
    before = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    for path in Path(name).glob("*.safetensors"):
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_weights_that_were_saved_as_one_tensor_are_trained_apart():
    save_decoder("llama")
    stored = find_model("stock")
    weights = {key: tensor.clone() for key, tensor in stored.weights().items()}
    weights["transformer.lm_head.weight"] = weights["transformer.decoder.embed_tokens.weight"]
    model = assemble(GptcliForCausalLM, stored.config, weights, "stock")
    model.get_output_embeddings().weight.data.zero_()
    assert model.get_input_embeddings().weight.all()
