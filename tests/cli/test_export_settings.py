"""A model with other settings than the paper's is exported if a stock class can be it, and refused by name if not."""

from dataclasses import replace

import pytest
import torch

from gptcli.runs.models import find_model
from tests.support import MICRO, error_of, run, sets, write_task


def pretrain(corpus, **settings):
    run("pretrain", corpus, *MICRO, *sets(**settings), "--steps", 2, "--out", "lm")


def finetune(model, out, **settings):
    file = write_task("a.csv", "classification", 20)
    run("finetune", "--train", file, "--model", model, "--steps", 1, *sets(**settings), "--out", out)


@pytest.mark.parametrize(
    "settings",
    [
        {"norm": "post", "activation": "relu", "tie_embeddings": False},
        {"norm": "post", "activation": "silu", "positions": "none"},
        {"norm": "pre", "activation": "squared-relu", "ffn_width": 20, "tie_embeddings": False},
    ],
)
def test_what_a_stock_class_can_express_is_exported_and_comes_back(corpus, settings):
    pretrain(corpus, **settings)
    finetune("lm", "classifier")
    ids = torch.arange(12)[None]
    for folder in ("lm", "classifier"):
        run("export", folder, "--out", f"stock-{folder}")  # which compares the stock logits with the run's
        ours, back = (find_model(name).language_model()(ids).logits for name in (folder, f"stock-{folder}"))
        torch.testing.assert_close(back, ours)


@pytest.mark.parametrize(("key", "value"), [("positions", "rotary"), ("activation", "squared-relu"), ("ffn_width", 20)])
def test_the_rest_is_refused_with_the_setting_that_is_why(corpus, key, value):
    pretrain(corpus, norm="post", **{key: value})
    assert f"{key}={value}" in error_of("export", "lm", "--out", "stock")


def test_mean_pooling_is_refused_and_the_advised_flag_gets_past(pretrained):
    finetune(pretrained, "run", pooling="mean")
    error = error_of("export", "run", "--out", "stock")
    assert "pooling=mean" in error and "--language-model" in error
    run("export", "run", "--out", "stock", "--language-model")


def test_each_later_setting_changes_the_shape_fingerprint(pretrained):
    model = find_model(pretrained)
    changes = [{}, {"activation": "relu"}, {"positions": "none"}, {"tie_embeddings": False}, {"pooling": "mean"}]
    prints = [replace(model, config=model.config_with(**change)).shape_fingerprint for change in changes]
    assert len(set(prints)) == len(changes) and prints[0] == model.shape_fingerprint
