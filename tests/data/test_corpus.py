import gzip
import json
import random
import textwrap
from collections import Counter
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
from tests.support import MICRO, THINGS, error_of, prose, run, sets, stop_at, weights_of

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
        "".join(f"can the {a} be moved next to the {b} before the end of the week\n" for a in THINGS for b in THINGS),
        "".join(f"hello. It is {' '.join(THINGS * 3)[: random.Random(n).randint(5, 70)]}\n" for n in range(200)),
    ],
    ids=["paragraphs", "records", "verse", "code", "messages of one length", "messages of any length"],
)
def test_text_that_is_not_wrapped_is_left_alone(text):
    assert "".join(unwrap([text], Counter())) == text


@given(st.lists(st.sampled_from([BOOK[:900], textwrap.fill(BOOK[:3000], 60), "\n", " ", "x" * 20_000]), max_size=8))
def test_unwrapping_changes_only_white_space(blocks):
    assert "".join(unwrap(blocks, Counter())).split() == "".join(blocks).split()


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
    monkeypatch.setattr(hub, "_require_connection", lambda: None)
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
    text_of(name, "b.txt")
    assert f"{name}: read as cp1251" in caplog.text and "--encoding" in caplog.text


WRAPPED = "\n\n".join(textwrap.fill(paragraph, 72) for paragraph in PARAGRAPHS[:150])


@pytest.mark.parametrize(
    "part",
    [
        "```sh\necho the first line of this script is about as long as a line of prose\nexit\n```",
        "    print the first line of this script which is as long as a line of prose\n    stop",
        "import boats\nprint(boats)",
        "- the first item of this list is about as long as a whole line of prose\n- and the second is not",
        "| the first row of this table is as long | as a whole line of prose is |\n| a | b |",
    ],
    ids=["fenced code", "indented code", "bare code", "list", "table"],
)
def test_what_is_not_prose_keeps_its_lines_inside_wrapped_prose(part):
    Path("notes.md").write_text(f"{WRAPPED}\n\n{part}\n\n{WRAPPED}")
    clean = "\n\n".join(PARAGRAPHS[:150])
    assert text_of("notes.md") == f"{clean}\n\n{part}\n\n{clean}|"


def test_joined_lines_are_counted_even_when_the_tokens_are_cached():
    Path("book.txt").write_text(WRAPPED)
    joined = WRAPPED.count("\n") - WRAPPED.count("\n\n") * 2
    for out in ("first", "second"):
        assert f"Joined {joined:,} lines" in run("pretrain", "book.txt", *MICRO, "--steps", 1, "--out", out).stderr


def test_json_lines_without_a_suffix_are_a_table_and_nested_rows_are_refused():
    Path("part_07").write_text('{"title": "A", "text": "one\\n1"}\n{"title": "B", "text": "two"}\n')
    assert text_of("part_07") == "one\n1|two|" and text_of("part_07", text_column="title") == "A|B|"
    for name in ("chats", "chats.jsonl"):
        Path(name).write_text('{"messages": [{"role": "user", "content": "hello"}]}\n' * 2)
        assert '"messages" is not text' in error_of("pretrain", name)


@pytest.mark.parametrize(
    ("sources", "flags", "setting"),
    [
        (["a.txt"], sets(text_column="body"), "text_column"),
        (["a.txt"], ["--no-header"], "no_header"),
        (["a.jsonl"], sets(end_of_document="END"), "end_of_document"),
        ([], ["--encoding", "cp1250"], "encoding"),
    ],
)
def test_a_setting_that_applies_to_no_source_is_refused(sources, flags, setting):
    for name in sources:
        Path(name).write_text('{"text": "one"}\n')
    assert f"The setting {setting} applies to" in error_of("pretrain", *sources, *flags)
    assert not list(Path().glob("runs/*"))


def test_a_run_of_the_first_reader_resumes_on_the_same_tokens(monkeypatch):
    Path("chat.txt").write_text(
        "".join(f"can the {a} be moved next to the {b} before the end of the week\n" for a in THINGS for b in THINGS)
    )
    command = ["pretrain", "chat.txt", *MICRO, "--steps", 4]
    with monkeypatch.context() as patch:
        first_reader = lambda *given, **named: replace(find_corpus(*given, **named), reader_version=1)  # noqa: E731
        patch.setattr("gptcli.jobs.pretrain.find_corpus", first_reader)
        assert "Joined 35 lines" in run(*command, "--out", "unbroken").stderr
        stop_at(patch, 2)
        run(*command, "--out", "stopped", status=130)
    record = json.loads(Path("stopped/run.json").read_text())
    del record["inputs"]["corpus_reader"]
    Path("stopped/run.json").write_text(json.dumps(record))
    assert "Resuming from step 2" in run("resume", "stopped").stderr
    assert weights_of("stopped") == weights_of("unbroken")
    assert "Joined" not in run(*command, "--out", "new").stderr
