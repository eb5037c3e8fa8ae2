"""Perplexity and the zero-shot rules, against computations that take one sequence at a time."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import matthews_corrcoef

from gptcli.data.tasks.examples import Example
from gptcli.data.tasks.recipe import ZeroShot, find_task
from gptcli.data.tasks.splits import TaskData
from gptcli.runs.models import find_model
from gptcli.scoring.likelihood import windows
from gptcli.scoring.zero_shot import ZeroShotScorer, best_threshold, options_of
from gptcli.system.hardware import Hardware
from tests.support import error_of, prose, run, run_json


@torch.no_grad()
def token_log_probs(model, ids):
    logits = model(torch.tensor([ids[:-1]])).logits[0]
    return logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]].tolist()


@given(st.integers(2, 80), st.integers(1, 12), st.data())
def test_every_token_after_the_first_is_scored_once_at_any_stride(size, context, data):
    spans = list(windows(np.arange(size), context, data.draw(st.integers(1, context))))
    assert [token for span in spans for token in span.ids[-span.scored :]] == list(range(1, size))
    assert all(span.scored < len(span.ids) <= context + 1 for span in spans)


@pytest.mark.parametrize("stride", [1, 5, 16])
def test_perplexity_is_the_mean_over_tokens(pretrained, stride):
    text, stored = prose(3, seed=5), find_model(pretrained)
    Path("text.txt").write_text(text)
    model, (ids,) = stored.language_model(), stored.tokenizer.encode([text])
    starts = [max(0, -(-(place - 16) // stride) * stride) for place in range(len(ids))]
    total = -sum(token_log_probs(model, ids[starts[place] : place + 1])[-1] for place in range(1, len(ids)))
    result = run_json(
        "eval", pretrained, "--text", "text.txt", "--context", 16, "--stride", stride, "--precision", "fp32"
    )
    assert (result["tokens"], result["context"], result["stride"]) == (len(ids) - 1, 16, stride)
    loss, bits = total / (len(ids) - 1), total / math.log(2) / len(text.removeprefix("the"))
    assert result["metrics"] == pytest.approx(
        {"loss": loss, "perplexity": math.exp(loss), "bits_per_byte": bits}, rel=1e-4
    )


@pytest.mark.parametrize("name", ["cola", "sst2", "race", "dprd"])
@pytest.mark.parametrize("context", [48, 24])
def test_batched_zero_shot_scores_equal_one_at_a_time(pretrained, published, name, context):
    stored, task = find_model(pretrained), find_task(name)
    model, tokenizer = stored.language_model(), stored.tokenizer
    model.config.n_positions = context
    examples = TaskData.locate(task, published).split("train").examples
    actual, truncated = ZeroShotScorer(model, tokenizer, Hardware("cpu", "fp32")).option_scores(
        task.zero_shot, examples, None
    )
    cut = 0
    for example, scores in zip(examples, actual, strict=True):
        options = [tokenizer.encode(list(option)) for option in options_of(task.zero_shot, example)]
        excess = max(0, max(len(before) + len(after) for before, after in options) - context)
        cut += excess > 0
        for (before, after), score in zip(options, scores, strict=True):
            before = [tokenizer.end_of_text_id, *(before[excess:] or before[-1:])]
            scored = token_log_probs(model, (before + after)[: context + 1])[len(before) - 1 :]
            assert score == pytest.approx(sum(scored) if name == "sst2" else np.mean(scored), abs=1e-4)
    assert truncated == cut and (cut or (name, context) != ("race", 24))


def test_the_rules_build_the_papers_prompts():
    assert options_of(find_task("sst2").zero_shot, Example(("a film .",))) == [
        ("a film . very", f" {w}") for w in ("negative", "positive")
    ]
    assert options_of(ZeroShot(rule="answer"), Example(("Doc.", "Why?"), ("So.",))) == [("Doc. Why?", " So.")]
    winograd = Example(("The kit hit a pit as it fell and it broke.", "it"), ("The kit", "A pit"))
    assert options_of(ZeroShot(rule="pronoun"), winograd) == [
        (f"The kit hit a pit as {name}", " fell and it broke.") for name in ("the kit", "a pit")
    ]


@pytest.mark.filterwarnings("ignore")
@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 1)), min_size=2, max_size=20))
def test_the_threshold_maximises_matthews_correlation(rows):
    scores, labels = np.array(rows).T
    best = max(matthews_corrcoef(labels, scores > threshold) for threshold in set(scores))
    assert matthews_corrcoef(labels, scores > best_threshold(scores, labels)) == pytest.approx(best)


def test_zero_shot_shows_four_tasks_beside_chance_and_never_scores_the_thresholds_split(pretrained, published):
    command = ("eval", pretrained, "--zero-shot", "--data", published)
    found = {
        score["task"]: (score["split"], next(iter(score["baseline"].values()))) for score in run_json(*command)["tasks"]
    }
    assert found == {"cola": ("dev", 0), "sst2": ("dev", 0.5), "race": ("test", 0.25), "dprd": ("test", 0.5)}
    assert "Chance" in run(*command, "--task", "dprd").stdout
    assert "set on train" in error_of(*command, "--task", "cola", "--split", "train")
