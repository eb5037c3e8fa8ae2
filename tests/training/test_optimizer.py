import pytest
import torch

from gptcli.hardware import Hardware
from gptcli.model import GptcliConfig, GptcliForCausalLM
from gptcli.settings import Training
from gptcli.training import memory
from gptcli.training.optimizer import Optimizer, rate_factor


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 1, 0.8535534, 0.5, 0.1464466]),
        ("hold-decay", [0.5, 1, 1, 1, 1, 0.5]),
    ],
)
def test_schedules(schedule, expected):
    assert [rate_factor(Training(schedule=schedule, warmup_steps=2), step, 6) for step in range(6)] == pytest.approx(
        expected
    )


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_decay_is_decoupled_and_spares_biases_and_gains(optimizer):
    model = GptcliForCausalLM(GptcliConfig(vocab_size=9, n_embd=8, n_layer=1, n_head=1))
    for parameter in model.parameters():
        parameter.data.fill_(1)
        parameter.grad = torch.zeros_like(parameter)
    Optimizer(model, Training(lr=1, weight_decay=0.5, optimizer=optimizer)).step(0.5)
    assert all((parameter == (1 if parameter.ndim == 1 else 0.75)).all() for parameter in model.parameters())


def test_the_micro_batch_is_sized_from_the_memory_available(monkeypatch):
    with torch.device("meta"):
        model = GptcliForCausalLM(GptcliConfig())

    def budget(gigabytes, checkpointing=False):
        monkeypatch.setattr(memory, "available_bytes", lambda device: gigabytes * 1e9)
        return memory.fitting_tokens(model, Hardware("cpu", "bf16"), checkpointing)

    assert budget(1) < budget(3.2) < budget(3.2, checkpointing=True) <= budget(64) == budget(640)


def test_a_containers_memory_limit_counts(tmp_path):
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "listing").write_text("0::/job/step\n")
    for folder, limit in (("job", "1000"), ("job/step", "max")):
        (tmp_path / folder / "memory.max").write_text(limit)
        (tmp_path / folder / "memory.stat").write_text("anon 300\nfile 600\n")
    assert min(memory.cgroup_headroom(tmp_path, tmp_path / "listing")) == 700
