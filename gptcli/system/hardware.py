"""Choose the device and the precision, and communicate between the processes of a distributed run."""

import atexit
import copy
import logging
import os
import platform
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState, PartialState

from gptcli.errors import RunError, UsageError
from gptcli.system.memory import keep_freed_memory, require_memory

log = logging.getLogger(__name__)
T = TypeVar("T")
Model = TypeVar("Model", bound=torch.nn.Module)

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_MPI_VARIABLES = ("LOCAL_RANK", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
_UNSUPPORTED_PLUGINS = ("DEEPSPEED", "FSDP", "MEGATRON_LM", "PARALLELISM_CONFIG")


class Hardware:
    """This process's device, precision and rank. The collective methods also work with a single process."""

    def __init__(self, device: str = "auto", precision: str = "auto") -> None:
        _refuse_unsupported_launch()
        self.device = _choose_device(device)
        self.rank, self.processes = 0, 1
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            if self.device.type == "mps":
                raise UsageError("Several processes cannot share an MPS device. Use one, or add --device cpu.")
            backend = "nccl" if self.device.type == "cuda" and dist.is_nccl_available() else "gloo"  # Windows has none
            state = PartialState(cpu=self.device.type == "cpu", backend=backend, timeout=timedelta(minutes=30))
            _patient_group()  # made now, while no process is busy
            self.rank, self.processes = state.process_index, state.num_processes
            self.device = self.device if self.device.type == "cpu" else state.device
        if self.device.type == "cuda":
            self.device = torch.device("cuda", self.device.index or 0)
            torch.cuda.set_device(self.device)
        self.precision = _choose_precision(precision, self.device)
        # Unless the user named the precision, a model that it would ruin runs in fp32: see scoring/precision.py.
        self.is_precision_named = precision != "auto" or os.environ.get("ACCELERATE_MIXED_PRECISION") in _DTYPES
        if self.device.type == "cuda":
            torch.set_float32_matmul_precision("highest")  # not TF32, which rounds as fp16 does
            torch.backends.cudnn.allow_tf32 = self.precision != "fp32"  # for the LSTM
        elif self.device.type == "cpu":
            keep_freed_memory()

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @contextmanager
    def accelerator(self, **options: Any) -> Iterator[Accelerator]:
        """Yield an Accelerator for one run. Its state is process-wide, so any earlier one is put aside meanwhile."""
        states = [AcceleratorState, GradientState]
        if self.processes == 1:
            states.append(PartialState)
        earlier = [dict(state._shared_state) for state in states]
        for state in states:
            state._shared_state.clear()
        # Under MPI, Accelerate would join processes that are each meant to work alone.
        unwanted = list(_MPI_VARIABLES) if self.processes == 1 else []
        unwanted.append("ACCELERATE_USE_CPU")  # it would overrule --device, and leave a GPU in fp32
        hidden = {name: os.environ.pop(name) for name in unwanted if name in os.environ}
        try:
            is_cpu, precision = self.device.type == "cpu", "no" if self.precision == "fp32" else self.precision
            accelerator = Accelerator(cpu=is_cpu, mixed_precision=precision, device_placement=False, **options)
            if is_cpu and precision == "fp16":  # Accelerate would silently compute in fp32
                accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu")
            yield accelerator
        finally:
            os.environ.update(hidden)
            for state, values in zip(states, earlier, strict=True):
                state._shared_state.clear()
                state._shared_state.update(values)

    def alone(self) -> "Hardware":
        """Return a single-process copy, for work that the other processes take no part in."""
        alone = copy.copy(self)
        alone.rank, alone.processes = 0, 1
        return alone

    def with_precision(self, precision: str) -> "Hardware":
        other = copy.copy(self)
        other.precision = precision
        return other

    def plain(self) -> "Hardware":
        """Return the reference that other hardware is compared with: one process on the CPU, in fp32."""
        plain = self.alone()
        plain.device, plain.precision = torch.device("cpu"), "fp32"
        return plain

    def place(self, model: Model) -> Model:
        """Move a model to the device, or refuse one that cannot fit there."""
        if self.device.type != "cpu":  # the host's memory was checked before the weights were read
            parameters = sum(parameter.numel() for parameter in model.parameters())
            bytes_each = 4 if self.precision == "fp32" else 6  # a low precision adds a copy
            require_memory(parameters, bytes_each, self.device, "The model", "Take a smaller one, or add --device cpu.")
        return model.to(self.device)

    def autocast(self) -> AbstractContextManager[Any]:
        """Return the autocast context for scoring and sampling. In training, the Accelerator sets the precision."""
        if self.precision == "fp32":
            return torch.autocast(self.device.type, enabled=False)
        return torch.autocast(self.device.type, _DTYPES[self.precision])

    def on_main(self, work: Callable[[], T]) -> T:
        """Do the work in the main process only. All processes get its result, or its error."""
        if self.processes == 1:
            return work()
        outcome: list[Any] = [None, None]
        if self.is_main:
            try:
                outcome[0] = work()
            except (UsageError, RunError, OSError) as error:
                outcome[1] = error
        with meeting_other_processes():
            dist.broadcast_object_list(outcome, group=_patient_group())
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]

    def gather(self, value: T) -> list[T]:
        """Return every process's value, in rank order."""
        values = [value] * self.processes
        if self.processes > 1:
            with meeting_other_processes():
                dist.all_gather_object(values, value, group=_patient_group())
        return values

    def describe(self) -> dict[str, Any]:
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else _processor_name()
        return {"device": self.device.type, "name": name, "precision": self.precision, "processes": self.processes}


@contextmanager
def deterministic_kernels() -> Iterator[None]:
    """Make a GPU use deterministic kernels, which add up in a fixed order. A CPU always does."""
    if torch.backends.mps.is_available():  # it has no such kernel for the embeddings' gradient, and may refuse to run
        log.warning("On a Mac, a run is exactly reproducible only with --device cpu.")
        yield
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


@cache
def _patient_group() -> Any:
    """Return a process group that can wait hours while the main process prepares data, and still notices a crash."""
    atexit.register(dist.destroy_process_group)
    return dist.new_group(backend="gloo", timeout=timedelta(days=2))


@contextmanager
def meeting_other_processes() -> Iterator[None]:
    """Report a failed collective operation as the death of another process."""
    try:
        yield
    except RuntimeError as error:
        raise RunError("Another process of this run has died. The same command resumes the run.") from error


def _refuse_unsupported_launch() -> None:
    asked = [name for name in _UNSUPPORTED_PLUGINS if os.environ.get(f"ACCELERATE_USE_{name}", "").lower() == "true"]
    if os.environ.get("ACCELERATE_MIXED_PRECISION") == "fp8":
        asked.append("fp8")
    if os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "1") not in ("1", "auto"):
        asked.append("gradient accumulation steps (--batch-size is already the batch of a whole step)")
    if os.environ.get("ACCELERATE_DYNAMO_BACKEND", "NO").upper() != "NO":
        asked.append("a dynamo backend (use --compile)")
    if asked:
        raise UsageError(
            f"The Accelerate config asks for {' and '.join(asked)}, which gptcli does not support. "
            "It uses plain data parallelism: run `accelerate config` again, or launch with torchrun."
        )


def _choose_device(name: str) -> torch.device:
    is_present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    available = [kind for kind in is_present if is_present[kind]]
    if name == "auto" and os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true"):
        return torch.device("cpu")
    if name == "auto":
        if problem := _cuda_problem(0):
            _warn_once(f"Using the CPU. {problem}")
        return torch.device("cpu" if problem else available[0])
    gpus = ["cuda", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if name in gpus and (problem := _cuda_problem(torch.device(name).index or 0)):
        raise UsageError(problem)
    available += gpus[1:]
    if name not in available:
        raise UsageError(f'This machine has no device "{name}". Choose --device from: auto, {", ".join(available)}.')
    return torch.device(name)


def _cuda_problem(index: int) -> str | None:
    """Explain why this build of torch cannot use an NVIDIA GPU that is present. torch itself only warns."""
    if not torch.version.cuda or not torch.cuda.device_count():  # the count works even if the driver is too old
        return None
    hint = "PyTorch's cu126 build supports older drivers and GPUs. To install it, see pytorch.org/get-started."
    if not torch.cuda.is_available():
        return f"This torch is built for CUDA {torch.version.cuda}, which the NVIDIA driver fails to start. {hint}"
    major, minor = torch.cuda.get_device_capability(index)
    oldest = min(map(int, re.findall(r"\d+", " ".join(torch.cuda.get_arch_list()))), default=0)
    if 10 * major + minor < oldest:
        return f"This torch needs a GPU of sm_{oldest} or later, and this GPU is sm_{major}{minor}. {hint}"
    return None


@cache
def _warn_once(message: str) -> None:
    log.warning(message)


def _choose_precision(name: str, device: torch.device) -> str:
    if name not in ("auto", *_DTYPES):
        raise UsageError(f'There is no precision "{name}". Choose from: auto, {", ".join(_DTYPES)}.')
    if name != "auto":
        return name
    if (launched_with := os.environ.get("ACCELERATE_MIXED_PRECISION")) in _DTYPES:
        return launched_with
    if device.type == "cuda":
        if torch.cuda.is_bf16_supported(including_emulation=False):
            return "bf16"
        return "fp16" if torch.cuda.get_device_capability(device) >= (7, 0) else "fp32"  # older ones are slower in fp16
    return "bf16" if device.type == "cpu" and cpu_has_bf16() else "fp32"


def cpu_has_bf16() -> bool:
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def _processor_name() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
