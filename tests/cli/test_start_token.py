"""A model whose tokenizer begins every text with a start token is given that token by every command."""

import json
import math
from pathlib import Path

import pytest
import torch
import transformers as hf

from gptcli.data.corpus.batches import TextBatches
from gptcli.data.corpus.sources import find_corpus
from gptcli.data.corpus.token_cache import tokenise
from gptcli.data.tasks.examples import Example
from gptcli.data.tasks.recipe import ZeroShot
from gptcli.runs.models import find_model
from gptcli.scoring.zero_shot import ZeroShotScorer
from gptcli.system.hardware import Hardware
from tests.stock_models import save_decoder, save_tokenizer
from tests.support import error_of, prose, read_lines, read_rows, run, run_json, write_task

START, END = 1, 2
FP32 = ["--precision", "fp32"]


@pytest.fixture
def stock():
    save_decoder("llama", adds_start=True)
    return hf.AutoModelForCausalLM.from_pretrained("llama"), hf.AutoTokenizer.from_pretrained("llama")


@torch.no_grad()
def summed_loss(model, ids):
    ids = torch.tensor([ids])
    return float(model(ids, labels=ids).loss) * (ids.shape[1] - 1)


def test_perplexity_scores_all_of_the_text_and_begins_each_window_with_it(stock):
    model, tokenizer = stock
    text = prose(2)
    Path("a.txt").write_text(text)
    _, *ids = tokenizer(text).input_ids
    total = sum(summed_loss(model, [START, *ids[place : place + 16]]) for place in range(0, len(ids), 16))
    result = run_json("eval", "llama", "--text", "a.txt", "--context", 16, *FP32)
    assert result["tokens"] == len(ids) > 32
    assert result["metrics"]["loss"] == pytest.approx(total / len(ids), rel=1e-5)
    assert result["metrics"]["bits_per_byte"] == pytest.approx(total / math.log(2) / len(text), rel=1e-5)


def test_each_document_begins_with_it_and_it_is_not_scored(stock):
    texts = ["the cat is good.", "the dog was bad."]
    for name, text in zip("ab", texts, strict=True):
        Path(f"{name}.txt").write_text(text)
    tokenizer, corpus = find_model("llama").tokenizer, find_corpus(["a.txt", "b.txt"])
    a, b = tokenizer.encode(texts)
    assert tokenise(corpus, tokenizer.without_start_of_text()).ids.tolist() == [*a, END, *b]
    assert tokenise(corpus, tokenizer).ids.tolist() == [START, *a, END, START, *b]
    assert run_json("eval", "llama", "--text", "a.txt", "--text", "b.txt")["tokens"] == len([*a, END, *b])


def test_zero_shot_begins_with_it(stock):
    model, tokenizer = stock
    stored, text = find_model("llama"), "the cat is good."
    scorer = ZeroShotScorer(stored.language_model(), stored.tokenizer, Hardware("cpu", "fp32"))
    ((score,),), _ = scorer.option_scores(ZeroShot(rule="threshold"), [Example((text,))], None)
    ids = tokenizer(text).input_ids
    assert score == pytest.approx(-summed_loss(model, ids) / (len(ids) - 1), rel=1e-5)


@pytest.mark.parametrize("prompt", ["the cat", ""])
def test_generate_continues_as_transformers_does(stock, prompt):
    model, tokenizer = stock
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    expected = model.generate(ids, do_sample=False, max_new_tokens=8)[0, 1:]
    result = run_json("generate", "llama", prompt, "--temperature", 0, "--max-new-tokens", 8, *FP32)
    assert result["text"] == tokenizer.decode(expected)


def test_generate_keeps_it_when_the_prompt_is_cut(stock):
    model, tokenizer = stock
    prompt = prose(4)
    ids = torch.tensor([[START, *tokenizer(prompt).input_ids[-47:]]])
    result = run_json("generate", "llama", prompt, "--temperature", 0, "--max-new-tokens", 1, *FP32)
    assert result["continuation"] == tokenizer.decode(model(ids).logits[0, -1].argmax())


def test_every_sequence_of_continued_pretraining_begins_with_it(stock, corpus, monkeypatch):
    firsts = []

    class Watched(TextBatches):
        def micro_batches(self, *arguments):
            batches = super().micro_batches(*arguments)
            firsts.extend(int(token) for batch in batches for token in batch.flat.tokens[:: self.context])
            return batches

    monkeypatch.setattr("gptcli.jobs.pretrain.TextBatches", Watched)
    run("pretrain", corpus, "--model", "llama", "--steps", 2, "--batch-size", 4, "--out", "run")
    assert len(firsts) >= 8 and set(firsts) == {START} and find_model("run").tokenizer.start_of_text_id == START


def test_fine_tuning_reads_it_before_the_task_tokens(stock):
    file = write_task("dev.csv", "classification", 12, seed=1)
    files = ["--train", write_task("a.csv", "classification", 12), "--dev", file]
    run("finetune", *files, "--model", "llama", "--steps", 2, *FP32, "--method", "paper", "--out", "run")
    run("export", "run", "--out", "stock")
    classify = hf.pipeline("text-classification", model="stock")
    assert classify.tokenizer.decode(classify.tokenizer("the").input_ids) == "<s><|start|>the<|extract|>"
    scores = [answer["score"] for answer in classify([row["text"] for row in read_rows(file)])]
    assert scores == pytest.approx([row["confidence"] for row in read_lines("run/scores-dev.jsonl")], abs=1e-5)


def test_a_special_token_past_the_table_is_dropped_and_an_ordinary_one_refused():
    save_decoder("gemma", "gemma3_text", adds_start=True)
    size = json.loads(Path("gemma/config.json").read_text())["vocab_size"]
    assert save_tokenizer("gemma", adds_start=True, extra_special_tokens={"image_token": "<image>"}) == size + 1
    run(
        "finetune",
        "--train",
        write_task("a.csv", "classification", 12),
        "--model",
        "gemma",
        "--steps",
        1,
        "--method",
        "paper",
    )
    assert find_model("runs/a").tokenizer.task_ids == (size, size + 1, size + 2)
    run("export", "runs/a", "--out", "stock")
    save_tokenizer("gemma", added=["a word"])
    assert "not the one that its weights were trained with" in error_of("generate", "gemma", "the")
