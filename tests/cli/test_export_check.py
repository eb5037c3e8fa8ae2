"""An export is the run's model in the stock classes, whatever its tokenizer, or else there is no export."""

import errno
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors import SafetensorError

from gptcli import api
from gptcli.model.weights import stock
from gptcli.runs.models import StoredModel, find_model
from tests.stock_models import save_decoder
from tests.support import error_of, run, sets, task_rows, write_rows, write_task

TEXTS = ["  the cat is kind. ", "\n\nthe dog  is\r\n\n    grim.\n", "the mill  was grim. " * 30, "\u00a0</s> the road"]
DECODERS = {
    "spaces as tokens": {"family": "gpt_neox", "added": ["    ", "  "]},
    "line ends as tokens": {"family": "gemma", "added": ["\n", "\n\n"], "normalized": False, "adds_start": True},
    "a normalizer of its own": {"family": "qwen2"},
    "metaspace": {"family": "llama", "metaspace": True, "adds_start": True},
}


def finetune(model, kind="classification", *flags):
    run("finetune", "--train", write_task("a.csv", kind, 20), "--model", model, "--steps", 1, *flags, "--out", "run")


@pytest.mark.parametrize("decoder", DECODERS)
def test_the_stock_pipeline_gives_the_runs_probabilities_on_awkward_pairs(decoder):
    finetune(save_decoder("given", **DECODERS[decoder]), "entailment")
    run("export", "run", "--out", "stock")
    pairs = [*zip(TEXTS, reversed(TEXTS), strict=True), (TEXTS[0], ""), (TEXTS[0], " ")]
    rows = [{"premise": first, "hypothesis": second} for first, second in pairs]
    expected = [row["confidence"] for row in api.predict("run", rows, precision="fp32").predictions]
    for trust in (None, True):
        classify = hf.pipeline("text-classification", model="stock", trust_remote_code=trust)
        answers = classify([{"text": first, "text_pair": second} for first, second in pairs], truncation=True)
        assert [answer["score"] for answer in answers] == pytest.approx(expected, abs=1e-5)


def test_a_run_that_keeps_both_ends_of_a_long_text_is_refused(pretrained):
    finetune(pretrained, "entailment", *sets(long_text="both"))
    assert "long_text=both" in error_of("export", "run", "--out", "stock") and not Path("stock").exists()


def test_other_logits_fail_the_export_and_leave_nothing(pretrained, monkeypatch):
    monkeypatch.setattr(stock, "_TRANSPOSED", stock.re.compile(r"\.(c_attn|mlp\.c_proj|c_fc)\.weight$"))
    assert "other logits" in error_of("export", pretrained, "--out", "new/stock", status=1)
    assert not Path("new").exists()


def test_other_ids_fail_the_export_and_keep_the_earlier_one(pretrained, classifier, monkeypatch):
    run("export", pretrained, "--out", "stock")
    before = {path: path.read_bytes() for path in Path("stock").iterdir()}
    monkeypatch.setattr("gptcli.data.tokenizer.tokenizer.with_trimming", lambda backend: backend)
    assert "other tokens of '  Spaces" in error_of("export", classifier, "--out", "stock", "--overwrite", status=1)
    assert {path: path.read_bytes() for path in Path("stock").iterdir()} == before


def test_a_language_model_keeps_its_start_token_chat_template_and_ends_of_turn(corpus):
    save_decoder("given", adds_start=True, chat_template="{{ bos_token }}[{{ messages[0].content }}]")
    hf.GenerationConfig(eos_token_id=[2, 7]).save_pretrained("given")
    run("pretrain", corpus, "--model", "given", "--steps", 1, "--batch-size", 2, "--out", "run")
    run("export", "run", "--out", "stock")
    given, exported = map(hf.AutoTokenizer.from_pretrained, ["given", "stock"])
    assert exported("the cat").input_ids == given("the cat").input_ids
    assert exported.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False) == "<s>[hi]"
    generation = hf.GenerationConfig.from_pretrained("stock")
    assert (generation.bos_token_id, generation.eos_token_id) == (given.bos_token_id, [2, 7])


def test_an_untied_decoders_classifier_can_be_fine_tuned_again(pretrained):
    finetune(save_decoder("given", config={"tie_word_embeddings": False}))
    run("export", "run", "--out", "stock")
    torch.testing.assert_close(find_model("stock").weights(), find_model("run").weights())
    write_task("b.csv", "classification", 30, seed=1)
    run("finetune", "--train", "b.csv", "--model", "stock", "--steps", 1, "--out", "again")
    shutil.copytree("stock", "bare", ignore=shutil.ignore_patterns("output_layer.*"))
    assert "the run that it was exported from" in error_of("finetune", "--train", "b.csv", "--model", "bare")
    run("export", pretrained, "--out", "stock", "--overwrite")
    assert not Path("stock/output_layer.safetensors").exists()


def test_no_card_and_no_file_of_an_export_holds_a_local_name_or_a_training_text(pretrained):
    rows = [row | {"text": f"{row['text']} zebra crossing"} for row in task_rows("classification", 20)]
    base = shutil.copytree(pretrained, Path("acme/secret-lm"))
    run(
        "finetune", "--train", write_rows("secret-rows.csv", rows), "--model", base, "--steps", 1, "--out", "secret-run"
    )
    shutil.rmtree("acme")  # the base's name now looks like a Hub id
    run("export", "secret-run", "--out", "secret-export")
    assert "Its labels are: Bad, Good." in Path("secret-export/README.md").read_text()
    for path in [Path("secret-run/README.md"), *Path("secret-export").iterdir()]:
        assert not any(word.encode() in path.read_bytes() for word in ("secret", "zebra", str(Path.cwd()))), path


def test_the_weights_are_read_once(classifier, monkeypatch):
    weights, reads = StoredModel.weights, []
    monkeypatch.setattr(StoredModel, "weights", lambda self: reads.append(self.name) or weights(self))
    run("export", classifier, "--out", "stock")
    assert len(reads) == 1


def test_a_file_that_would_change_the_export_is_refused(pretrained):
    Path("special_tokens_map.json").write_text(json.dumps({"eos_token": "!"}))
    assert "would change the export" in error_of("export", pretrained, "--out", ".", "--overwrite")


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json", "README.md"])
def test_a_full_disk_names_the_file_and_leaves_nothing(pretrained, monkeypatch, name):
    def fail_to_save(*arguments):
        raise SafetensorError("I/O error: No space left on device")

    def fail_to_flush(path):
        if path.name.endswith(f".{name}"):
            raise OSError(errno.ENOSPC, "No space left on device")

    if name == "model.safetensors":
        monkeypatch.setattr("gptcli.model.weights.stock.save_file", fail_to_save)
    monkeypatch.setattr("gptcli.system.files.flush_to_disk", fail_to_flush)
    error = error_of("export", pretrained, "--out", "stock", status=1)
    assert f"Cannot write {Path('stock', name)}: " in error and "No space" in error and not Path("stock").exists()


def test_a_full_disk_names_the_tokenizer_of_a_run(pretrained, monkeypatch):
    def fail_to_flush(path):
        if path.name.endswith(".tokenizer.json"):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("gptcli.system.files.flush_to_disk", fail_to_flush)
    command = ["finetune", "--train", write_task("a.csv", "classification", 20), "--model", pretrained, "--out", "run"]
    assert f"{Path('run', 'tokenizer.json')}: No space" in error_of(*command, status=1)
