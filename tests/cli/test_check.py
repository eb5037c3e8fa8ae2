import json
from pathlib import Path

import pytest
import torch

from gptcli.model.fast import attention
from gptcli.system.hardware import _choose_precision
from gptcli.training.optimizer import Optimizer
from tests.support import error_of, run, run_json


@pytest.fixture(autouse=True)
def _time_a_tiny_model(monkeypatch):
    from gptcli.records import find_recipe

    monkeypatch.setattr("gptcli.jobs.check.find_recipe", lambda kind, name: find_recipe(kind, "tiny"))
    monkeypatch.setattr("gptcli.training.cost.time_an_update", lambda updates, patience: 1.0)


def test_a_sound_device_passes_and_the_result_is_saved():
    result = run_json("check", "--out", "check.json")
    assert result["passed"] and len(result["checks"]) == 14 and result["tokens_per_second"] == 16 * 128
    assert json.loads(Path("check.json").read_text()) == result
    Path("check.json").write_text("mine")
    assert "--overwrite" in error_of("check", "--out", "check.json")


def test_a_broken_kernel_and_a_broken_resume_fail(monkeypatch):
    backward = attention._BandedAttention.backward
    monkeypatch.setattr(attention._BandedAttention, "backward", lambda ctx, grad: backward(ctx, 2 * grad))
    monkeypatch.setattr(Optimizer, "load", lambda self, tensors: None)
    result = json.loads(run("check", "--device", "cpu", "--json", status=1).stdout)
    assert not result["passed"] and {row["name"] for row in result["checks"] if row["passed"]} == {"LSTM", "Dropout"}


@pytest.mark.parametrize(("capability", "precision"), [((6, 1), "fp32"), ((7, 5), "fp16"), ((9, 0), "bf16")])
def test_each_generation_of_gpu_gets_its_precision(capability, precision, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: capability >= (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert _choose_precision("auto", torch.device("cuda")) == precision
