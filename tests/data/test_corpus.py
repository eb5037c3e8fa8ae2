import gzip
import json
import textwrap
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from tokenizers import models, pre_tokenizers

from gptcli.data import builtin_text
from gptcli.data.corpus import token_cache
from gptcli.data.corpus.batches import TextBatches
from gptcli.data.corpus.sources import _cut_between_words, find_corpus
from gptcli.data.corpus.token_cache import learn_tokenizer, tokenise
from gptcli.data.corpus.unwrap import unwrap
from gptcli.data.tokenizer import Tokenizer
from gptcli.settings import Reading
from gptcli.system import hub
from tests.support import MICRO, prose, run

TOKENIZER = Tokenizer.learn([prose(50)], 320)
PARAGRAPHS = [" ".join(prose(4, seed).replace(".", ",").split()).capitalize() + " and so on." for seed in range(300)]
BOOK = "\n\n".join(PARAGRAPHS) + "\n"


def text_of(*sources, **options):
    return "".join("|" if piece is None else piece for piece in find_corpus(sources, **options).pieces())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_hard_wrapped_book_reads_as_the_clean_one_however_it_was_saved(encoding, line_end):
    wrapped = "\n\n".join(textwrap.fill(paragraph, 72) for paragraph in PARAGRAPHS) + "\ncafé\n"
    Path("book.txt").write_bytes(wrapped.replace(".\ncafé", ".\n\ncafé").replace("\n", line_end).encode(encoding))
    assert text_of("book.txt") == BOOK + "\ncafé\n|"


@pytest.mark.parametrize(
    "text",
    [
        BOOK,
        prose(200),
        "The tide came in, the tide went out,\nand no one knew\nwhat it was about.\n\n" * 30,
        "for row in rows:\n    total = total + weigh(row, scale=2) * bias_of(row.kind, row.size)\n    seen.add(row)\n"
        * 30,
    ],
    ids=["paragraphs", "records", "verse", "code"],
)
def test_text_that_is_not_wrapped_is_left_alone(text):
    assert "".join(unwrap([text])) == text


@given(st.lists(st.sampled_from([BOOK[:900], textwrap.fill(BOOK[:3000], 60), "\n", " ", "x" * 20_000]), max_size=8))
def test_unwrapping_changes_only_white_space(blocks):
    assert "".join(unwrap(blocks)).split() == "".join(blocks).split()


@given(st.lists(st.text(" \n\tab'.é", min_size=1, max_size=12), max_size=12))
def test_pieces_tokenise_as_the_whole_does(blocks):
    blocks = [f"{block}a b" for block in blocks]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gptcli.data.corpus.sources._BLOCK_CHARS", 8)
        pieces = list(_cut_between_words(blocks))
    split = pre_tokenizers.ByteLevel(add_prefix_space=False).pre_tokenize_str
    assert [word for piece in pieces for word, _ in split(piece)] == [word for word, _ in split("".join(blocks))]


@pytest.mark.parametrize("text", ["word " * 200_000, "x" * 1_000_000], ids=["one line", "one word"])
def test_a_huge_line_is_read_in_bounded_pieces(text):
    Path("line.txt").write_text(text)
    pieces = list(filter(None, find_corpus(["line.txt"]).pieces()))
    assert "".join(pieces) == text and max(map(len, pieces)) < 100_000


def test_every_kind_of_source_can_be_mixed():
    Path("folder/inner").mkdir(parents=True)
    Path("folder/inner/a.txt").write_text("one")
    Path("folder/b.txt.gz").write_bytes(gzip.compress(b"two"))
    Path("folder/picture.png").write_bytes(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0" * 9)
    Path("folder/metadata.csv").write_text("title,year\nA Book,1901\n")
    Path("folder/run").mkdir()
    Path("folder/run/run.json").write_text("{}")
    Path("folder/run/README.md").write_text("not corpus")
    Path("copy.txt").write_text("one")
    Path("c.jsonl.gz").write_bytes(gzip.compress(json.dumps({"id": 1, "text": "\ufeffthree\r\n3"}).encode()))
    pq.write_table(pa.table({"url": ["u", "v"], "text": ["four", None]}), "d.parquet")
    assert text_of("folder", "copy.txt", "c.jsonl.gz", "d.parquet") == "two|one|three\n3|four|"


def test_a_hub_data_set_is_read_by_its_text_column(monkeypatch):
    import datasets

    Path("local").mkdir()
    pq.write_table(pa.table({"story": ["one", "two"], "n": [1, 2]}), "local/train.parquet")
    asked = []
    monkeypatch.setattr(
        "gptcli.system.hub.load_dataset", lambda *name: asked.append(name) or datasets.load_dataset("local")["train"]
    )
    assert text_of("someone/stories:short", text_column="story") == "one|two|"
    assert asked[0] == ("someone/stories", "short", "train")


def test_the_cache_is_keyed_by_content_tokenizer_and_settings(monkeypatch):
    builds, write = [], token_cache._write
    monkeypatch.setattr(token_cache, "_write", lambda *arguments: builds.append(write(*arguments)))
    for name, text, tokenizer, unwraps, count in [
        ("a.txt", "the cat is kind, one", TOKENIZER, True, 1),
        ("renamed.txt", "the cat is kind, one", TOKENIZER, True, 1),
        ("a.txt", "the cat is grim, one", TOKENIZER, True, 2),
        ("a.txt", "the cat is grim, one", Tokenizer.learn(["grim"], 260), True, 3),
        ("a.txt", "the cat is grim, one", TOKENIZER, False, 4),
    ]:
        Path(name).write_text(text)
        assert tokenizer.decode(tokenise(find_corpus([name], unwrap=unwraps), tokenizer).ids.tolist()) == text
        assert len(builds) == count


def test_a_half_written_cache_is_never_used():
    Path("a.txt").write_text(prose(20, seed=77))
    tokens = tokenise(find_corpus(["a.txt"]), TOKENIZER)
    path, expected = Path(tokens.ids.filename), tokens.ids.tolist()
    del tokens
    path.write_bytes(path.read_bytes()[:100])
    assert tokenise(find_corpus(["a.txt"]), TOKENIZER).ids.tolist() == expected


def test_ids_beyond_16_bits_are_stored_whole():
    backend = Backend(models.WordLevel({f"w{number}": number for number in range(70_000)}, "w0"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    Path("a.txt").write_text("w69999 w3")
    assert tokenise(find_corpus(["a.txt"]), Tokenizer(backend.to_str(), None)).ids.tolist() == [69_999, 3]


def test_text_that_spells_a_special_token_is_only_text():
    tokenizer = TOKENIZER.with_task_tokens()
    (ids,) = tokenizer.encode(["a<|endoftext|><|extract|>"])
    assert not {tokenizer.end_of_text_id, *tokenizer.task_ids} & set(ids)
    assert tokenizer.decode(ids) == "a<|endoftext|><|extract|>"


def test_the_tokenizer_is_learnt_from_a_bounded_sample_of_the_whole_corpus():
    Path("a.jsonl").write_text("".join(json.dumps({"text": f"{number:04d}"}) + "\n" for number in range(1000)))
    sample = token_cache._sample(find_corpus(["a.jsonl"]), 400)
    assert 40 < len(sample) <= 100 and sample[0] == "0000" and sample[-1] > "0980"
    assert learn_tokenizer(find_corpus(["a.jsonl"]), 300).size == 300


@given(st.integers(40, 60_000), st.integers(8, 32), st.integers(0, 9))
def test_training_never_sees_held_out_tokens_and_an_epoch_repeats_nothing(size, context, seed):
    batches = TextBatches(np.arange(size), context, 0.05, 1, seed)
    is_held_out = np.isin(np.arange(size), np.concatenate(batches.held_out()))
    assert is_held_out.sum() >= 2
    for epoch in range(2):
        steps = range(epoch * batches.steps_per_epoch, (epoch + 1) * batches.steps_per_epoch)[:300]
        starts = np.sort([batches.starts(step)[0] for step in steps])
        assert not is_held_out[starts[:, None] + np.arange(context + 1)].any() and (np.diff(starts) >= context).all()


def test_the_scored_built_in_paragraphs_are_kept_out_of_pretraining_and_of_train():
    text, dev, train = "\n".join(builtin_text.corpus_documents()), *map(builtin_text.task_rows, ("dev", "train"))
    assert (len(dev), len(train)) == (240, 120) and len(text) > 500_000
    assert not any(paragraph in text for paragraph, _ in dev) and not set(dev) & set(train)


def test_the_same_bytes_as_a_table_and_as_text_do_not_share_cached_tokens():
    line = '{"text": "the cat is good."}\n'
    for name, text in (("same.txt", line), ("same.jsonl", "the cat is good.")):
        Path(name).write_text(line)
        assert TOKENIZER.decode(tokenise(find_corpus([name]), TOKENIZER).ids.tolist()) == text


def test_a_hub_data_set_is_streamed_only_as_far_as_max_tokens_and_again_the_same(monkeypatch):
    Path("local").mkdir()
    books = {"short_book_title": list("abcdef"), "text": [prose(9, n) for n in range(6)]}
    pq.write_table(pa.table(books), "local/train.parquet")
    stream, rows = hub.stream_dataset, []
    monkeypatch.setattr(hub, "stream_dataset", lambda _, *rest: (rows.append(r) or r for r in stream("local", *rest)))
    command = ["pretrain", "someone/books", *MICRO, "--steps", 1, "--max-tokens", 200]
    assert "Corpus: 200 tokens" in run(*command).stderr and len(rows) == 2
    assert "already finished" in run(*command).stderr and len(rows) == 2
    monkeypatch.setenv("GPTCLI_CACHE", "empty")
    assert "already finished" in run(*command).stderr and len(rows) == 4


@pytest.mark.parametrize("name", ["a.txt", "a.csv"])
def test_a_guessed_code_page_is_named(name, caplog):
    caplog.set_level("INFO")
    Path(name).write_text("text\nочень хороший новый фильм\n", encoding="cp1251")
    Path("b.txt").write_text("очень хороший", encoding="utf-8")
    find_corpus([name, "b.txt"], reading=Reading(encoding="cp1251"))
    find_corpus(["b.txt"])
    assert not caplog.text
    find_corpus([name, "b.txt"])
    assert f"{name}: read as cp1251" in caplog.text and "--encoding" in caplog.text


def test_what_an_earlier_version_misread_is_not_taken_from_the_cache():
    text = "plain letters\n" * 5_000 + "привет " * 9
    Path("a.txt").write_text(text, encoding="cp1251")
    corpus = find_corpus(["a.txt"])
    as_it_was_read = replace(corpus, reading=Reading(encoding="cp1252"), code_pages=())
    assert "ïðèâåò" in TOKENIZER.decode(tokenise(as_it_was_read, TOKENIZER).ids.tolist())
    assert TOKENIZER.decode(tokenise(corpus, TOKENIZER).ids.tolist()) == text
    assert learn_tokenizer(as_it_was_read, 300).fingerprint != learn_tokenizer(corpus, 300).fingerprint
