"""A study on a user's file: it trains as `finetune --train` does, and never scores rows that a model has seen."""

import json
import random
from pathlib import Path

from gptcli.data.corpus.sources import find_corpus
from gptcli.studies.contamination import find_in_corpus
from tests.support import MICRO, error_of, nonsense, prose, run, run_json, write_rows

ROWS = [{"text": nonsense(number, 16), "label": "ab"[number % 2]} for number in range(60)]


def study(text="vary: {lr: [0.001, 0.002]}"):
    write_rows("a.csv", ROWS)
    Path("mine.yaml").write_text(f"tasks: [a.csv]\n{text}\n")
    return ["ablate", "mine.yaml", "--steps", 1]


def settings_of(cell):
    return json.loads(Path(cell["folder"], "run.json").read_text())["settings"]


def test_every_row_is_used_with_the_defaults_of_finetune(pretrained, default_folds):
    Path("small.yaml").write_text("preset: tiny\nsettings: {max_examples: 20}\n")
    result = run_json(*study(), "--model", pretrained, "--scale", "small.yaml")
    alone = run_json("finetune", "--train", "a.csv", "--model", pretrained, "--steps", 1, "--lr", 0.001)
    first = result["cells"][0]
    assert settings_of(first)["method"] == "prompt"
    assert (first["train_examples"], first["examples"], first["metrics"]) == (60, 60, alone["metrics"])
    assert result["claims"][0]["low"] is not None


def test_variants_share_the_papers_method_if_one_has_no_pretraining(pretrained):
    cells = run_json(*study("vary: {pretrained: [true, false]}"), "--model", pretrained)["cells"]
    assert [settings_of(cell)["method"] for cell in cells] == ["paper", "paper"]


def test_a_model_that_was_fine_tuned_on_the_rows_is_not_scored_on_them(pretrained):
    command = study()
    run("finetune", "--train", "a.csv", "--model", pretrained, "--steps", 1, "--folds", 2, "--out", "seen")
    assert "trained on all 60 rows" in error_of(*command, "--model", "seen")


def test_a_corpus_that_holds_the_scored_rows_is_refused():
    Path("corpus.txt").write_text(prose(100) + "".join(f"{row['text'].upper()}!\n" for row in ROWS))
    assert "corpus holds 6 of the 6 rows" in error_of(*study(), "--corpus", "corpus.txt", "--scale", "demo")
    run("pretrain", "corpus.txt", *MICRO, "--steps", 1, "--out", "model")
    assert "corpus holds" in error_of(*study(), "--model", "model")
    assert not Path("runs/ablate/cells").exists()


def test_the_search_finds_what_a_plain_one_does():
    rng = random.Random(0)
    text = " ".join(nonsense(number) for number in range(4000))  # several pieces long
    Path("corpus.txt").write_text(text)
    plain = text.replace(" ", "").encode()
    starts = [0, len(plain) - 16, *range(24_500, 24_700, 7), *rng.sample(range(len(plain) - 99), 200)]
    texts = [plain[start : start + rng.randrange(16, 99)] + b"!" * rng.randrange(2) for start in starts]
    assert find_in_corpus(find_corpus(["corpus.txt"]), texts) == {one for one in texts if one in plain}
