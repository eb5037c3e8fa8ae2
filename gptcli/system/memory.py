"""Measure the available memory, recognise out-of-memory errors, and tune the allocator."""

import ctypes
import os
import platform
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import torch

from gptcli.errors import UsageError

BYTES_TO_LOAD, BYTES_TO_TRAIN = 8, 16  # for each parameter: two copies in fp32; or one, its gradient and two moments


def available_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return min(psutil.virtual_memory().available, *cgroup_headroom()) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def require_memory(parameters: int, bytes_each: int, device: torch.device, what: str, hint: str) -> None:
    """Refuse a model that cannot fit in the device's memory even with nothing else running."""
    if device.type == "cuda":
        capacity = torch.cuda.get_device_properties(device).total_memory
    else:
        capacity = min(cgroup_headroom()) + psutil.Process().memory_info().rss
    if parameters * bytes_each > capacity:
        raise UsageError(
            f"{what} has {parameters:,} parameters, which need {parameters * bytes_each / 1e9:,.1f} GB here. "
            f"The {'GPU' if device.type == 'cuda' else 'machine'} has {capacity / 1e9:,.1f} GB. {hint}"
        )


def cgroup_headroom(root: Path = Path("/sys/fs/cgroup"), listing: Path = Path("/proc/self/cgroup")) -> list[int]:
    """Return what is left under each limit that a container or Slurm has set. The system's figure ignores them."""
    limits = [psutil.virtual_memory().total]
    for line in listing.read_text().splitlines() if listing.exists() else []:
        _, controllers, name = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        group = Path(name.lstrip("/"))
        limit_file, used_key = ("memory.limit_in_bytes", "total_rss") if controllers else ("memory.max", "anon")
        for folder in (root / controllers / level for level in (group, *group.parents)):
            with suppress(OSError, ValueError, KeyError):
                usage = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
                limits.append(int((folder / limit_file).read_text()) - int(usage[used_key]))
    return limits


def is_out_of_memory(error: BaseException) -> bool:
    signs = ["out of memory", "can't allocate memory", "not enough memory", "CUBLAS_STATUS_ALLOC_FAILED"]
    signs += ["Invalid buffer size"]  # MPS says this of one tensor that is too large
    is_refusal = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return is_refusal or isinstance(error, MemoryError | torch.OutOfMemoryError)


@cache
def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. By default it hands each back, and every step pays for the page faults anew."""
    # oneDNN caches a kernel for each shape, a thousand by default. Flat batches have so many that the heap fragments.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "128")
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, -1)
