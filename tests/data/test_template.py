"""What a tokenizer puts around a text, and that a saved one does the same in Transformers."""

from pathlib import Path

import pytest
import transformers as hf

from gptcli.data.tokenizer import Template, Tokenizer
from gptcli.data.tokenizer.paper_rules import build_paper_tokenizer
from tests.stock_models import save_tokenizer

A, B = "the cat is kind.", "the mill was grim."


def loaded(**options):
    save_tokenizer("given", **options)
    return Tokenizer.load(Path("given"), "given")


@pytest.mark.parametrize("adds_start", [False, True])
@pytest.mark.parametrize("prompt", [None, ('This text: "', '" and "', '" means'), ("", "", " is")])
def test_a_saved_wrapping_is_read_back_and_is_what_transformers_adds(adds_start, prompt):
    plain = loaded(adds_start=adds_start)
    start = (plain.id_of("<s>"),) if adds_start else ()
    tokenizer = plain.with_prompt(*prompt) if prompt else plain.with_task_tokens()
    before, between, after = map(tuple, plain.encode(prompt)) if prompt else zip(tokenizer.task_ids)
    assert tokenizer.template == Template(start + before, between, after)
    assert tokenizer.size == plain.size + (0 if prompt else 3)

    tokenizer.save(Path("saved"), 32, "classification")
    again, stock = Tokenizer.load(Path("saved"), "saved"), hf.AutoTokenizer.from_pretrained("saved")
    assert (again.template, again.text_opening) == (tokenizer.template, start)
    assert again.fingerprint == tokenizer.fingerprint
    a, b = plain.encode([A, B])
    assert stock(A).input_ids == [*start, *before, *a, *after]
    assert stock(A, B).input_ids == [*start, *before, *a, *between, *b, *after]
    assert len(stock(A * 20, B, truncation=True).input_ids) == 32
    assert stock.pad_token_id not in (None, after[-1])
    assert again.with_task_tokens().template.opening[:-1] == start  # a new task leaves the old wrapping behind


def test_a_prompt_pads_with_another_token_than_its_last_even_with_no_end_of_text():
    definition, *_ = Tokenizer.learn([], 257).arguments()
    tokenizer = Tokenizer(definition, None).with_prompt("", "", "!")
    assert tokenizer.id_of(tokenizer.pad_token(for_task=True)) not in (None, *tokenizer.template.closing)


def test_a_language_models_tokenizer_keeps_its_start_token_and_chat_template():
    loaded(adds_start=True, chat_template="{{ bos_token }}{{ messages[0].content }}").with_task_tokens().save(
        Path("saved"), 32
    )
    given, saved = map(hf.AutoTokenizer.from_pretrained, ["given", "saved"])
    assert saved(A).input_ids == given(A).input_ids
    assert saved.apply_chat_template([{"role": "user", "content": A}], tokenize=False) == f"<s>{A}"


def test_a_start_token_is_no_part_of_the_fingerprint():
    tokenizer = loaded(adds_start=True)
    without = tokenizer.without_start_of_text()
    assert without.start_of_text_id is None and without.fingerprint == tokenizer.fingerprint


def test_a_prompt_ends_in_a_token_even_where_a_line_end_gives_none():
    papers = Tokenizer(build_paper_tokenizer({"<unk>": 0, "is</w>": 1, ".</w>": 2}, []).to_str(), None)
    assert papers.encode(["\n"]) == [[]]
    assert papers.with_prompt("", "", "\n").template.closing == (2,)
