"""Ways to run a backbone's own modules with less work. Each lasts for a `with` block, and changes no result."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gptcli.model.backbone import GptcliModel


@contextmanager
def _with_forwards(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    earlier = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        module.forward = forward
    try:
        yield
    finally:
        for module, before in earlier.items():
            del module.forward
            if before:
                module.forward = before


def compiled_blocks(backbone: GptcliModel) -> AbstractContextManager[None]:
    return _with_forwards({block: _compiled_for_training(block) for block in backbone.blocks})


def _compiled_for_training(block: nn.Module) -> Callable[..., Any]:
    """Scoring is too brief to repay compiling."""
    plain = block.forward
    compiled = partial(torch.compile(inspect.unwrap(type(block).forward)), block)
    if getattr(block, "gradient_checkpointing", False):  # it goes around the compiled code, which cannot contain it
        compiled = partial(checkpoint, compiled, use_reentrant=False)
    return lambda *inputs, **named: (compiled if block.training else plain)(*inputs, **named)


@contextmanager
def sparse_embedding_gradient(backbone: GptcliModel) -> Iterator[None]:
    """On a CPU, add a few rows to the gradient that a tied output layer has made, and not a second whole table."""
    embeddings: Any = backbone.get_input_embeddings()
    embeddings.sparse = backbone.output_layer().weight is embeddings.weight and embeddings.weight.device.type == "cpu"
    try:
        yield
    finally:
        embeddings.sparse = False
