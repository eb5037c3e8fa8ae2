"""What other programs, and gptcli itself, need in order to read an export correctly.

benchmarks/interop.py runs the same exports through transformers.js and Transformers 4.
"""

import json
import shutil
import unicodedata
from pathlib import Path

import pytest
import tokenizers
import transformers as hf

from gptcli import api
from gptcli.data.tokenizer import Tokenizer
from gptcli.runs.models import find_model
from tests.stock_models import save_decoder
from tests.support import ROOT, error_of, read_lines, run, run_json, sets, write_rows, write_task


def read(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def finetune(model, kind="classification", *flags):
    run("finetune", "--train", write_task("a.csv", kind, 20), "--model", model, "--steps", 1, *flags, "--out", "run")


def test_each_entry_of_the_template_is_one_token_and_is_named_by_it(pretrained):
    finetune(pretrained, "classification", *sets(prompt='$A: "{text}" is'))
    run("export", "run", "--out", "stock")
    processor = read("stock/tokenizer.json")["post_processor"]
    vocabulary = tokenizers.Tokenizer.from_file("stock/tokenizer.json").get_vocab()
    by_name = [vocabulary[entry["SpecialToken"]["id"]] for entry in processor["single"] if "SpecialToken" in entry]
    template = find_model("run").tokenizer.template
    assert by_name == [*template.opening, *template.closing] and len(by_name) > 4
    run("export", pretrained, "--out", "plain")
    assert read("plain/tokenizer.json")["post_processor"]["single"] == [{"Sequence": {"id": "A", "type_id": 0}}]


LINEAR = {"rope_type": "linear", "factor": 2.0}


@pytest.mark.parametrize(
    ("family", "rope", "old_names"),
    [
        ("llama", LINEAR, {"rope_theta": 777.0, "rope_scaling": LINEAR}),
        ("gpt_neox", {"partial_rotary_factor": 0.5}, {"rotary_emb_base": 777.0, "rotary_pct": 0.5}),
    ],
)
def test_the_configs_use_the_names_that_transformers_4_reads(family, rope, old_names):
    save_decoder("given", family, config={"rope_parameters": {"rope_type": "default", "rope_theta": 777.0} | rope})
    run("export", "given", "--out", "stock")
    assert old_names.items() <= read("stock/config.json").items()
    assert read("stock/tokenizer_config.json")["tokenizer_class"] == "PreTrainedTokenizerFast"


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_a_publishers_rules_are_kept_though_its_tokenizer_class_would_replace_them(family):
    save_decoder("plain", family)
    Path("plain/tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer", "eos_token": "</s>"}')
    shutil.copytree("plain", "given")
    publishers = tokenizers.Tokenizer.from_file("given/tokenizer.json")
    steps = [tokenizers.pre_tokenizers.Split("h", "isolated"), publishers.pre_tokenizer]
    publishers.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(steps)
    publishers.save("given/tokenizer.json")
    ids = publishers.encode("the cat").ids
    assert hf.AutoTokenizer.from_pretrained("given")("the cat").input_ids != ids
    run("export", "given", "--out", "stock")
    assert hf.AutoTokenizer.from_pretrained("stock")("the cat").input_ids == ids
    assert read("stock/tokenizer.json")["pre_tokenizer"] == read("given/tokenizer.json")["pre_tokenizer"]
    # Stored runs know their base model by the ids of its tokenizer's class, but a cache must tell the two apart.
    given, plain = find_model("given"), find_model("plain")
    assert given.fingerprint == plain.fingerprint and given.tokenizer.cache_key != plain.tokenizer.cache_key


@pytest.mark.parametrize("method", ["prompt", "paper"])
def test_a_new_run_and_its_export_read_decomposed_accents_as_composed_ones(pretrained, method):
    finetune(pretrained, "classification", "--method", method)
    run("export", "run", "--out", "stock")
    texts = [unicodedata.normalize(form, "giao hàng chậm") for form in ("NFC", "NFD")]
    run("predict", "run", write_rows("new.csv", [{"text": text} for text in texts]), "--out", "out.jsonl")
    composed, decomposed = read_lines("out.jsonl")
    assert composed["confidence"] == pytest.approx(decomposed["confidence"], abs=1e-6)
    composed, decomposed = hf.AutoTokenizer.from_pretrained("stock")(texts).input_ids
    assert composed == decomposed


def test_a_stored_run_keeps_its_own_tokenizer():
    composed, decomposed = Tokenizer.load(ROOT / "tests/past/v0.3.0/prompt", "run").encode(["\u00e9", "e\u0301"])
    assert composed != decomposed


@pytest.mark.parametrize(("base", "kind"), [("own", "classification"), ("decoder", "entailment")])
def test_predict_eval_and_load_open_an_export_and_agree_with_its_run(pretrained, base, kind):
    model = pretrained if base == "own" else save_decoder("given", config={"tie_word_embeddings": False})
    finetune(model, kind, *sets(long_text="tail", max_length=12))
    run("export", "run", "--out", "stock")
    new = write_task("new.csv", kind, 12, seed=5)
    new.write_text(new.read_text().replace("the ", "that "))
    for folder in ("run", "stock"):
        run("predict", folder, new, "--out", f"{folder}.jsonl", "--probabilities", "--precision", "fp32")
    assert read_lines("stock.jsonl") == [pytest.approx(row, abs=1e-5) for row in read_lines("run.jsonl")]
    loaded = api.load("stock", precision="fp32").predict(new).predictions
    assert [row["prediction"] for row in loaded] == [row["prediction"] for row in read_lines("run.jsonl")]
    assert run_json("eval", "stock", "--file", new)["metrics"] == run_json("eval", "run", "--file", new)["metrics"]
    assert "--file" in error_of("eval", "stock")
    Path("stock/gptcli.json").write_text("{}")
    assert "gptcli.json is damaged" in error_of("predict", "stock", new)


def test_an_export_of_an_earlier_release_is_refused_without_the_advice_to_discard_its_head():
    old, file = ROOT / "tests/past/v0.3.0/export", write_task("a.csv", "classification", 20)
    for command in (["predict", old, file], ["predict", old, file, "--labels", "a,b"], ["eval", old, "--file", file]):
        error = error_of(*command)
        assert "export that run again" in error and "--labels" not in error
    finetune(old)  # it still serves as a base model
