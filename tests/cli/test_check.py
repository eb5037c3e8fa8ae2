import json
import tomllib
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

from gptcli.model import stock_decoder
from gptcli.model.fast import attention
from gptcli.system.hardware import _choose_device, _choose_precision
from gptcli.training.optimizer import Optimizer
from tests.support import ROOT, error_of, run, run_json


@pytest.fixture(autouse=True)
def _time_a_tiny_model(monkeypatch):
    from gptcli.records import find_recipe

    monkeypatch.setattr("gptcli.jobs.check.find_recipe", lambda kind, name: find_recipe(kind, "tiny"))
    monkeypatch.setattr("gptcli.training.cost.time_an_update", lambda updates, patience: 1.0)


def test_a_sound_device_passes_and_the_result_is_saved():
    result = run_json("check", "--out", "check.json")
    assert result["passed"] and len(result["checks"]) == 17 and result["tokens_per_second"] == 16 * 128
    assert json.loads(Path("check.json").read_text()) == result
    assert "--overwrite" in error_of("check", "--out", "check.json")


def test_a_broken_kernel_and_a_broken_resume_fail(monkeypatch):
    backward = attention._BandedAttention.backward
    monkeypatch.setattr(attention._BandedAttention, "backward", lambda ctx, grad: backward(ctx, 2 * grad))
    monkeypatch.setattr(Optimizer, "load", lambda self, tensors: None)
    result = json.loads(run("check", "--device", "cpu", "--json", status=1).stdout)
    passed = [(row["name"], row["precision"]) for row in result["checks"] if row["passed"] and row["name"] != "LSTM"]
    with_sdpa = [("Llama with a prompt and LoRA", precision) for precision in ("fp32", "fp16")]
    assert not result["passed"] and passed == [*with_sdpa, ("Dropout", "fp32")]


@pytest.mark.parametrize(("capability", "precision"), [((6, 1), "fp32"), ((7, 5), "fp16"), ((9, 0), "bf16")])
def test_each_generation_of_gpu_gets_its_precision(capability, precision, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: capability >= (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert _choose_precision("auto", torch.device("cuda")) == precision


@pytest.mark.parametrize(
    ("starts", "capability", "said"), [(False, (8, 6), "built for CUDA 13.0"), (True, (6, 1), "is sm_61")]
)
def test_a_gpu_that_this_torch_cannot_use_is_explained(starts, capability, said, monkeypatch):
    monkeypatch.delenv("ACCELERATE_USE_CPU")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    answers = {"is_available": starts, "device_count": 1, "get_device_capability": capability}
    for name, answer in (answers | {"get_arch_list": ["sm_75", "sm_90", "sm_120", "compute_120"]}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    for message in (error_of("check", "--device", "cuda"), run("generate", "runs/missing", status=2).stderr):
        assert said in message and "cu126" in message
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (7, 5))
    assert _choose_device("auto").type == "cuda"


def test_macos_needs_a_torch_whose_attention_is_right_there():
    required = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    macos = {"sys_platform": "darwin"}
    on_macos = [one for one in required if one.name == "torch" and (not one.marker or one.marker.evaluate(macos))]
    assert [all(version in one.specifier for one in on_macos) for version in ("2.12.1", "2.13.0")] == [False, True]


def test_the_default_classifiers_attention_is_checked(monkeypatch):
    shapes, attend = set(), stock_decoder.flat_attention

    def attend_to_wrong_values(batch, p, queries, keys, values):
        shapes.add((queries.shape[1:], keys.shape[1:]))
        return attend(batch, p, queries, keys, values.flip(-1))

    monkeypatch.setattr(stock_decoder, "flat_attention", attend_to_wrong_values)
    result = json.loads(run("check", "--json", status=1).stdout)
    assert {row["name"] for row in result["checks"] if not row["passed"]} == {"Llama with a prompt and LoRA"}
    assert shapes == {((3, 64), (1, 64))}
