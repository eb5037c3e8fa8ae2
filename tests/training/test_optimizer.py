import pytest
import torch

from gptcli.model import GptcliConfig, GptcliForCausalLM
from gptcli.settings import Training
from gptcli.system.hardware import Hardware
from gptcli.system.memory import cgroup_headroom
from gptcli.training import cost
from gptcli.training.optimizer import Muon, Optimizer
from gptcli.training.schedule import rate_factor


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
    both = Optimizer(model, Training(lr=1, weight_decay=0.5, optimizer=optimizer), "fp32")
    both.set_lr_factor(0.5)
    both.step()
    assert all((parameter == (1 if parameter.ndim == 1 else 0.75)).all() for parameter in model.parameters())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_muon_moves_matrices_as_the_stock_one_does(dtype):
    torch.manual_seed(0)
    starts = [torch.randn(shape) for shape in [(48, 16), (16, 32), (48, 16)]]
    ours, stock = ([start.clone().requires_grad_() for start in starts] for _ in range(2))
    optimizers = [Muon(ours, 0.1, 0.1, dtype), torch.optim.Muon(stock, 0.1, 0.1, adjust_lr_fn="match_rms_adamw")]
    for _ in range(4):
        for mine, theirs in zip(ours, stock, strict=True):
            mine.grad = theirs.grad = torch.randn_like(mine)
        for optimizer in optimizers:
            optimizer.step()
    for start, mine, theirs in zip(starts, ours, stock, strict=True):
        assert (mine - theirs).norm() < 0.03 * (theirs - start).norm()  # the stock one rounds to bf16


@pytest.mark.parametrize(
    ("precision", "dtype"), [("fp32", torch.float32), ("fp16", torch.float32), ("bf16", torch.bfloat16)]
)
def test_muon_multiplies_in_bf16_only_if_the_run_does(precision, dtype, monkeypatch):
    seen = set()

    def multiply(first, *others, **factors):
        seen.add(first.dtype)
        return torch.baddbmm(first, *others, **factors)

    monkeypatch.setattr(torch.Tensor, "baddbmm", multiply)
    model = GptcliForCausalLM(GptcliConfig(vocab_size=9, n_embd=8, n_layer=1, n_head=1))
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    Optimizer(model, Training(optimizer="muon"), precision).step()
    assert seen == {dtype}


def test_the_micro_batch_is_sized_from_the_memory_available(monkeypatch):
    with torch.device("meta"):
        model = GptcliForCausalLM(GptcliConfig())

    def budget(gigabytes, checkpointing=False):
        monkeypatch.setattr(cost, "available_bytes", lambda device: gigabytes * 1e9)
        monkeypatch.setattr(type(model), "is_activation_checkpointing", checkpointing)
        return cost.tokens_per_pass(model, Hardware("cpu", "bf16"))

    assert budget(1) < budget(3.2) < budget(3.2, checkpointing=True) <= budget(64) == budget(640)


def test_a_containers_memory_limit_counts(tmp_path):
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "listing").write_text("0::/job/step\n")
    for folder, limit in (("job", "1000"), ("job/step", "max")):
        (tmp_path / folder / "memory.max").write_text(limit)
        (tmp_path / folder / "memory.stat").write_text("anon 300\nfile 600\n")
    assert min(cgroup_headroom(tmp_path, tmp_path / "listing")) == 700
