"""Test a device: compare each fast path with the plain formulas, resume a crashed run, and measure the speed."""

import math
import tempfile
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

from safetensors.torch import load

from gptcli.errors import UsageError
from gptcli.jobs.pretrain import new_config, pretrain
from gptcli.records import Preset, find_recipe, read_recipe
from gptcli.results import CheckResult, CheckRow
from gptcli.runs.folder import library_versions
from gptcli.settings import PretrainSettings, resolve
from gptcli.system import progress
from gptcli.system.files import write_json
from gptcli.system.hardware import Hardware
from gptcli.system.outputs import check_output
from gptcli.training.agreement import dropout_error, kernel_error
from gptcli.training.cost import forward_flops, matmul_flops_per_second, pretraining_tokens_per_second

# The largest relative errors that rounding can explain. On a GPU, cuDNN's fp32 is TF32, which rounds as fp16 does.
_LIMITS = {"fp32": 1e-4, "bf16": 0.05, "fp16": 0.01}
_LLAMA = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 192, "intermediate_size": 64}
_LLAMA |= {"num_attention_heads": 3, "num_key_value_heads": 1}
_COMPARISONS: dict[str, dict[str, Any]] = {
    "Pretraining and perplexity": {"format": None},
    "Pairs in both orders, pre-norm": {"format": "similarity", "norm": "pre"},
    "Answers that share a prefix": {"format": "multiple-choice"},
    "LSTM": {"format": "entailment", "backbone": "lstm"},
    # The default classifier in small: a Llama with grouped keys and heads of 64, a shared prompt, and LoRA.
    "Llama with a prompt and LoRA": {
        "format": "classification",
        "backbone": "stock",
        "stock": _LLAMA,
        "n_embd": 192,
        "prompt": ["Text: ", "", " Topic:"],
        "lora_rank": 4,
    },
}


def check(*, device: str = "auto", out: str | Path | None = None, overwrite: bool = False) -> CheckResult:
    """Run every check, and save the result in `out` as JSON. A failure is a row of the result, and is not raised."""
    hardware = Hardware(device)
    if hardware.processes > 1:
        raise UsageError("check runs in one process. Start it without torchrun or accelerate launch.")
    if out:
        check_output(Path(out), "--out", [".json"], overwrite=overwrite)

    rows, speed = [], {}
    with progress.track("Checking", len(_LIMITS) + 2) as advance, progress.quietly():
        for done, precision in enumerate(_LIMITS, 1):
            for name, model in _COMPARISONS.items():
                is_tf32 = (name, precision, hardware.device.type) == ("LSTM", "fp32", "cuda")
                limit = _LIMITS["fp16" if is_tf32 else precision]
                rows.append(_row(name, precision, limit, partial(kernel_error, Hardware(device, precision), **model)))
            advance(done, precision)
        hardware = Hardware(device)  # the precisions above have changed torch's global flags
        rows.append(_row("Dropout", "fp32", 0.01, partial(dropout_error, hardware)))
        limit = 1e-4 if hardware.device.type == "mps" else 0.0  # MPS adds up in no fixed order
        rows.append(_row("Resume", hardware.precision, limit, partial(_resume, device)))
        advance(len(_LIMITS) + 1, "speed")
        try:
            speed = _speed(hardware)
        except Exception as error:
            rows.append(CheckRow(name="Speed", precision=hardware.precision, passed=False, failure=repr(error)))

    facts = {"hardware": hardware.describe(), "versions": library_versions(), "checks": rows}
    result = CheckResult.model_validate(facts | speed | {"passed": all(row.passed for row in rows)})
    if out:
        Path(out).parent.mkdir(parents=True, exist_ok=True)
        write_json(Path(out), result.as_json())
    return result


def _row(name: str, precision: str, limit: float, measure: Callable[[], float]) -> CheckRow:
    try:
        error = measure()
    except Exception as failure:
        return CheckRow(name=name, precision=precision, passed=False, failure=f"{type(failure).__name__}: {failure}")
    if not math.isfinite(error):
        return CheckRow(name=name, precision=precision, passed=False, failure="The result is not finite.")
    return CheckRow(name=name, precision=precision, passed=error <= limit, error=error, limit=limit)


def _crash_at_step_5(done: float, status: str) -> None:
    if done == 5:
        raise InterruptedError


def _resume(device: str) -> float:
    """Return the largest difference between the weights of an unbroken run and of one that crashed."""
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "text.txt")
        text.write_text(" ".join(str(number**2) for number in range(3000)))
        run = partial(pretrain, text, preset="tiny", steps=8, save_every=2, deterministic=True, device=device)
        run(out=Path(folder, "unbroken"))
        with suppress(InterruptedError), progress.shown_by(lambda *_: nullcontext(_crash_at_step_5)):
            run(out=Path(folder, "broken"))
        if not any(Path(folder, "broken/checkpoints").glob("step-*")):
            raise RuntimeError("the run that crashed left no checkpoint")
        run(out=Path(folder, "broken"))
        # Read, not mapped: Windows cannot delete a file that is mapped.
        one, other = (load(Path(folder, name, "model.safetensors").read_bytes()) for name in ("unbroken", "broken"))
        return max((one[name] - other[name]).abs().max().item() for name in one)


def _speed(hardware: Hardware) -> dict[str, object]:
    preset = "paper" if hardware.device.type == "cuda" else "small"
    settings, _ = resolve(PretrainSettings, read_recipe(Preset, find_recipe("preset", preset)).settings)
    config = new_config(settings, settings.vocab_size)
    speed, peak = pretraining_tokens_per_second(config, settings, hardware, 3), matmul_flops_per_second(hardware)
    fraction = 3 * speed * forward_flops(config, settings.context, True) / peak
    return {"preset": preset, "tokens_per_second": speed, "peak_flops": peak, "share_of_peak": fraction}
