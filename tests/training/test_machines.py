"""What only a GPU, a Mac or Windows would show, brought about on a CPU."""

import errno
import os
import signal
import types
from functools import partial
from pathlib import Path

import pytest
import torch

from gptcli.cli.terminal import UnbreakableStream, next_step
from gptcli.errors import UsageError
from gptcli.jobs import check
from gptcli.model.fast import attention, lm_loss
from gptcli.runs.checkpoints import Checkpoints, TrainingState
from gptcli.runs.models import find_model
from gptcli.system import interrupts, windows
from gptcli.system.hardware import Hardware, deterministic_kernels
from gptcli.training.optimizer import Optimizer
from tests.model.test_decoders import save_decoder
from tests.support import MICRO, error_of, prose, run, run_json, sets


@pytest.fixture
def pretrain():
    Path("text.txt").write_text(prose(30))
    return ["pretrain", "text.txt", "--steps", 2, "--batch-size", 2]


def raising(error):
    def fail(*given, **named):
        raise error

    return fail


def test_fp16_attention_survives_scores_beyond_its_range():
    torch.manual_seed(0)
    queries, keys, values = (300 * torch.randn(3, 1, 2, 9, 8)).half().requires_grad_()
    with torch.autocast("cpu", torch.float16):
        mixed = attention.attention_kernel(queries, keys, values, None, 0.0)
    expected = torch.nn.functional.scaled_dot_product_attention(
        queries.float(), keys.float(), values.float(), is_causal=True
    )
    torch.testing.assert_close(mixed, expected.half())


@pytest.mark.parametrize("vocab_size", [40_478, 151_936])
def test_a_gpus_slices_of_logits_take_the_same_memory_whatever_the_vocabulary(vocab_size):
    hidden = torch.empty(32_768, 8, device="meta")
    rows = [piece.stop - piece.start for piece in lm_loss._slices(hidden, vocab_size)]
    assert sum(rows) == len(hidden)
    assert 1.5e9 < 10 * max(rows) * vocab_size <= lm_loss.logits_bytes(len(hidden), vocab_size, hidden.device) < 2.2e9


def test_a_model_too_large_for_the_gpu_is_refused_before_it_is_moved(pretrained, monkeypatch):
    model, hardware = find_model(pretrained).language_model(), Hardware("cpu", "bf16")
    hardware.device = torch.device("cuda")
    card = types.SimpleNamespace(total_memory=5 * model.num_parameters())
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    with pytest.raises(UsageError, match=r"The GPU has .* --device cpu"):
        hardware.place(model)


def test_running_out_of_memory_in_the_optimizer_or_in_generate_is_explained(pretrain, pretrained, monkeypatch):
    too_large = raising(RuntimeError("Invalid buffer size: 18.00 GB"))  # as MPS says it
    monkeypatch.setattr(Optimizer, "step", too_large)
    assert "the optimizer's state does not fit" in error_of(*pretrain, *MICRO, status=1)
    monkeypatch.setattr("gptcli.model.backbone.GptcliModel.logits", too_large)
    assert "Out of memory" in error_of("generate", pretrained, "the", status=1)


@pytest.mark.parametrize("kind", ["stock", "lstm", "nanochat"])
def test_compile_reaches_every_kind_of_backbone(kind, pretrain, monkeypatch):
    def counted(function):
        return lambda block, *given, **named: blocks.add(block) or function(block, *given, **named)

    blocks = set()
    monkeypatch.setattr(torch, "compile", counted)
    if kind == "stock":
        save_decoder("llama")
    models = {"stock": ["--model", "stock"], "lstm": [*MICRO, *sets(backbone="lstm")]}
    command = [*pretrain, *models.get(kind, [*MICRO, *sets(backbone="stock")])]  # what --preset auto builds
    command += ["--precision", "fp32"]  # a compiled block goes without some kernels, and so rounds differently
    plain = run_json(*command, "--out", "plain")["train_loss"]
    assert run_json(*command, "--compile")["train_loss"] == pytest.approx(plain, rel=1e-5)
    assert len(blocks) == find_model("plain").config.n_layer


def test_a_signal_does_not_wait_for_the_compiler(pretrain, monkeypatch):
    def signalled(*given, **named):
        signal.raise_signal(signal.SIGTERM)
        raise AssertionError("this would have waited")

    monkeypatch.setattr(torch, "compile", lambda function: signalled)
    assert "Stopped" in run(*pretrain, *MICRO, "--compile", status=128 + signal.SIGTERM).stderr


@pytest.mark.parametrize("has_mps", [False, True])
def test_on_a_mac_a_kernel_with_no_fixed_order_is_no_error(has_mps, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: has_mps)
    with deterministic_kernels():
        assert torch.are_deterministic_algorithms_enabled() != has_mps


@pytest.fixture
def on_windows(monkeypatch):
    monkeypatch.setattr(windows, "is_windows", lambda: True)
    monkeypatch.setattr(windows, "_SECONDS_BETWEEN_TRIES", (0, 0, 0))


def test_on_windows_a_rename_waits_for_a_reader(on_windows, monkeypatch):
    replace, tries = Path.replace, []

    def refuse_twice(source, target):
        if source.is_dir() and not tries.append(source) and len(tries) % 3:
            raise PermissionError(errno.EACCES, "Access is denied")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", refuse_twice)
    for step in (1, 2, 3):
        Checkpoints(Path("saved")).save(TrainingState(step), {"model": {"a": torch.ones(1)}})
    assert len(tries) == 12 and sorted(path.name for path in Path("saved").iterdir()) == [
        "step-00000002",
        "step-00000003",
    ]


def test_on_windows_every_file_of_a_run_and_of_an_export_waits_for_a_reader(on_windows, pretrain, monkeypatch):
    replace, refused = Path.replace, set()

    def refuse_once(source, target):
        if source not in refused:
            refused.add(source)
            raise PermissionError(errno.EACCES, "Access is denied")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", refuse_once)
    run(*pretrain, *MICRO, "--out", "run")
    run("export", "run", "--out", "stock")
    assert any(path.match(".partial-export-*/model.safetensors") for path in refused)
    assert any(path.name.endswith(".run.json") for path in refused)


@pytest.mark.parametrize(("has_nccl", "backend"), [(True, "nccl"), (False, "gloo")])
def test_several_gpus_meet_without_nccl_where_there_is_none(has_nccl, backend, monkeypatch):
    def joining(**options):
        raise ConnectionError(options["backend"])

    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: has_nccl)
    monkeypatch.setattr("gptcli.system.hardware.PartialState", joining)
    with pytest.raises(ConnectionError, match=backend):
        Hardware("cuda")


def test_on_windows_a_suggested_command_has_its_quotes(on_windows):
    said = next_step("gptcli", "predict", r"runs\a", "my rows.csv", "a,b").plain
    assert said == r'Next: gptcli predict runs\a "my rows.csv" "a,b"'
    assert '--out "my runs/lm"' in error_of("generate", "my runs/lm")


def test_on_windows_a_closed_pipe_is_outlived(on_windows):
    with Path("out.txt").open("w") as file:
        pipe = types.SimpleNamespace(write=raising(OSError(errno.EINVAL, "Invalid argument")), fileno=file.fileno)
        assert UnbreakableStream(pipe).write("text") == 4


@pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="needs a spare signal")
def test_on_windows_a_closed_console_asks_for_a_stop(monkeypatch):
    monkeypatch.setattr(signal, "SIGBREAK", signal.SIGUSR1, raising=False)
    with interrupts.stopping_on_request() as stop:
        signal.raise_signal(signal.SIGBREAK)
    assert stop.signal_number == signal.SIGBREAK


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's list of mapped files")
def test_check_deletes_no_file_that_is_mapped(monkeypatch):
    unlink, mapped = os.unlink, []

    def noting_unlink(path, **options):
        if str(path).endswith(".safetensors"):
            inode = os.stat(path, **options).st_ino  # noqa: PTH116 (relative to an open folder)
            mapped.append(f" {inode} " in Path("/proc/self/maps").read_text())
        unlink(path, **options)

    monkeypatch.setattr(os, "unlink", noting_unlink)
    monkeypatch.setattr(check, "pretrain", partial(check.pretrain, width=16, context=16, vocab_size=300))
    assert check._resume("cpu") == 0 and mapped and not any(mapped)
