"""Runs several commands in turn under one torchrun, to pay for the start once. Each may come with a fault."""

import json
import os
import signal
import sys
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import torch
from torch.nn.parallel import DistributedDataParallel

from gptcli.cli.app import app
from gptcli.model import GptcliForCausalLM

RANK = int(os.environ["RANK"])
plain = GptcliForCausalLM.forward


def with_fault(fault):
    calls = iter(range(1, 10_000))

    def forward(self, *arguments, flat=None, **more):
        if not self.training or self.config.n_embd != 48:  # the small model that checks the kernels is another
            return plain(self, *arguments, flat=flat, **more)
        if RANK == 1 and fault == "memory" and len(flat.flat.tokens) > 100:
            raise torch.OutOfMemoryError
        if RANK == 1 and fault in ("SIGTERM", "SIGKILL") and next(calls) == 5:
            signal.raise_signal(getattr(signal, fault))
        return plain(self, flat=flat)

    return mock.patch.object(GptcliForCausalLM, "forward", forward)


def note_ddp(module, *_):
    if isinstance(module, DistributedDataParallel):
        Path(f"ddp.{RANK}").touch()


if __name__ == "__main__":
    torch.nn.modules.module.register_module_forward_pre_hook(note_ddp)
    for name, (words, fault) in json.loads(Path(sys.argv[1]).read_text()).items():
        with Path(f"{name}.{RANK}.out").open("w") as file, redirect_stdout(file), with_fault(fault):
            status = app(words, standalone_mode=False)
        if status and fault != "SIGTERM":
            sys.exit(status)
