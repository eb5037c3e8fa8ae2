"""A LoRA needs its base model, so nothing may replace that, and a copy of the LoRA has to bring it along."""

import shutil
from pathlib import Path

import pytest

from tests.support import MICRO, error_of, run, run_json, stop_at, weights_of, write_task


@pytest.fixture
def lora():
    return ["finetune", "--train", write_task("a.csv", "classification", 20), "--steps", 2, "--lora", 2]


def test_no_command_writes_over_a_model_that_its_input_needs(pretrained, corpus, lora):
    shutil.copytree(pretrained, "lm")
    Path("link").symlink_to("lm")
    run(*lora, "--model", "lm", "--out", "first")
    run(*lora, "--model", "first", "--out", "second")
    for command in (
        [*lora, "--model", "first", "--out", "lm"],
        [*lora, "--model", "second", "--out", "first"],
        [*lora[:-2], "--model", "second", "--out", "link"],
        ["pretrain", corpus, "--model", "second", "--steps", 1, "--out", "lm"],
    ):
        assert "is a LoRA on" in error_of(*command, "--overwrite")
    assert weights_of("lm") == weights_of(pretrained) and run_json("eval", "second")["examples"]


def test_an_export_does_not_replace_its_base_nor_advise_that(pretrained, lora):
    run("export", pretrained, "--out", "base")
    before = weights_of("base")
    run(*lora, "--model", "base", "--out", "run")
    assert "add --overwrite" not in error_of("export", "run", "--out", "base")
    assert "is a LoRA on" in error_of("export", "run", "--out", "base", "--overwrite")
    assert weights_of("base") == before


def test_a_model_of_links_keeps_the_files_that_they_lead_to(pretrained, lora):
    shutil.copytree(pretrained, "lm")
    Path("links").mkdir()
    for file in Path("lm").iterdir():
        Path("links", file.name).symlink_to(file.resolve())
    assert "the model itself" in error_of(*lora, "--model", "links", "--out", "lm", "--overwrite")


def test_a_lora_on_a_stopped_lora_on_a_stopped_pretraining_resumes_and_loads_without_either(corpus, lora, monkeypatch):
    last = [*lora, "--model", "middle", "--out", "last", "--overwrite"]
    with monkeypatch.context() as patch:
        stop_at(patch, 1)
        run("pretrain", corpus, *MICRO, "--steps", 2, "--out", "lm", status=130)
        run(*lora, "--model", "lm", "--out", "middle", status=130)
        run(*last, status=130)
    shutil.rmtree("lm")
    shutil.rmtree("middle")
    finished = run_json("resume", "last")
    Path("last").rename("moved")
    assert run_json("eval", "moved")["metrics"] == finished["metrics"]
    assert "is a LoRA on" in error_of("export", "moved", "--out", "moved/checkpoints/start", "--overwrite")
