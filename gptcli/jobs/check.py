"""Test the user's own device: each fast path against the plain formulas, a resume, and the speed."""

import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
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
from gptcli.system.files import read_json, write_json
from gptcli.system.hardware import Hardware
from gptcli.training.agreement import dropout_error, kernel_error
from gptcli.training.cost import forward_flops, matmul_flops_per_second, pretraining_tokens_per_second

# The relative errors that rounding explains. On a GPU, cuDNN's fp32 is TF32, which rounds as fp16 does.
_LIMITS = {"fp32": 1e-4, "bf16": 0.05, "fp16": 0.01}
_COMPARISONS: dict[str, dict[str, Any]] = {
    "Pretraining and perplexity": {"format": None},
    "Pairs in both orders, pre-norm": {"format": "similarity", "norm": "pre"},
    "Answers that share a prefix": {"format": "multiple-choice"},
    "LSTM": {"format": "entailment", "backbone": "lstm"},
}


def check(*, device: str = "auto", out: str | Path | None = None, overwrite: bool = False) -> CheckResult:
    """Nothing is downloaded. A check that fails, or raises an error, is a row of the result. `out` gets it as JSON."""
    hardware = Hardware(device)
    if hardware.processes > 1:
        raise UsageError("check runs in one process. Start it without a launcher.")
    if out and not overwrite:
        _refuse_to_replace(Path(out))

    rows, speed = [], {}
    with progress.track("Checking", len(_LIMITS) + 2) as advance, progress.quietly():
        for done, precision in enumerate(_LIMITS, 1):
            for name, model in _COMPARISONS.items():
                is_tf32 = (name, precision, hardware.device.type) == ("LSTM", "fp32", "cuda")
                limit = _LIMITS["fp16" if is_tf32 else precision]
                rows.append(_row(name, precision, limit, partial(kernel_error, Hardware(device, precision), **model)))
            advance(done, precision)
        hardware = Hardware(device)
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


class _Crash(Exception):
    pass


@contextmanager
def _crashing_display(title: str, total: float | None, done: float) -> Iterator[progress.Advance]:
    yield partial(_crash_at_step_5, title)


def _crash_at_step_5(title: str, done: float, status: str) -> None:
    if title == "Training" and done == 5:
        raise _Crash


def _resume(device: str) -> float:
    """Return the largest difference between the weights of an unbroken run and of one that crashed."""
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "text.txt")
        text.write_text(" ".join(str(number**2) for number in range(3000)))
        run = partial(pretrain, text, preset="tiny", steps=8, save_every=2, deterministic=True, device=device)
        run(out=Path(folder, "unbroken"))
        with suppress(_Crash), progress.shown_by(_crashing_display):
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
    share = 3 * speed * forward_flops(config, settings.context, True) / peak
    return {"preset": preset, "tokens_per_second": speed, "peak_flops": peak, "share_of_peak": share}


def _refuse_to_replace(path: Path) -> None:
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    with suppress(OSError, ValueError):
        CheckResult.model_validate(read_json(path))
        return
    raise UsageError(f"{path} exists, and is not an earlier check. Name another file, or add --overwrite.")
