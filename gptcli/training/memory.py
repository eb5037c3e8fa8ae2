"""How many tokens fit in one pass. A CPU's system kills where a GPU refuses, so the first guess has to be safe."""

import math
import os
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from gptcli.hardware import Hardware
from gptcli.model.backbone import GptcliPreTrainedModel

# Tokens × width. A larger pass takes more memory and is no faster.
_LARGEST_PASS = {"cpu": 2**20, "mps": 2**22, "cuda": 2**26}
_LEAST_TOKENS = 64
_BYTES_PER_PARAMETER = 20  # gradient, two Adam moments, a low-precision copy, and temporaries


def fitting_tokens(model: GptcliPreTrainedModel, hardware: Hardware, gradient_checkpointing: bool) -> int:
    """Return a power of two, so that the budget does not move with every change in free memory."""
    config = model.config
    element = 4 if hardware.precision == "fp32" else 2
    if config.backbone == "lstm":
        per_token = 24 * config.lstm_units * element
    else:
        per_layer = (20 * element + 12) * config.n_embd + (element + 1) * config.n_head * min(config.n_positions, 512)
        per_token = per_layer * (2 if gradient_checkpointing else config.n_layer + 1)
    per_token += config.vocab_size * element
    spare = 0.8 * available_bytes(hardware.device) - _BYTES_PER_PARAMETER * model.num_parameters()
    tokens = 2 ** int(math.log2(_LARGEST_PASS[hardware.device.type] / max(config.n_embd, 256)))
    while tokens > _LEAST_TOKENS and tokens * per_token > spare:
        tokens //= 2
    return tokens


def available_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return min(psutil.virtual_memory().available, *cgroup_headroom()) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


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
