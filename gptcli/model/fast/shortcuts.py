"""Context managers that run a backbone's own modules with less work, and with the same result."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from gptcli.model.backbone import GptcliModel

# The parts of a block whose output for one token matters to no other token of that block.
_PER_TOKEN = ("mlp", "attn.c_proj", "self_attn.q_proj", "self_attn.o_proj", "self_attn.dense", "attention.dense")


@contextmanager
def with_forwards(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    with ExitStack() as stack:
        for module, forward in forwards.items():
            stack.enter_context(patch.object(module, "forward", forward))
        yield


def is_fixed(block: nn.Module) -> bool:
    """Tell whether a block is compiled or recomputed, and so has to be the same in every pass."""
    return block.training and ("forward" in vars(block) or getattr(block, "gradient_checkpointing", False))


def last_block_only_at(backbone: GptcliModel, tokens: Tensor) -> AbstractContextManager[None]:
    """Run the last block for these tokens alone. The other tokens supply only their keys and values."""
    if is_fixed(block := backbone.blocks[-1]):
        return nullcontext()
    parts = [part for name, part in block.named_modules() if name in _PER_TOKEN]
    return with_forwards({part: partial(_only_at, tokens, part.forward) for part in parts})


def _only_at(tokens: Tensor, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    outputs = forward(x.index_select(-2, tokens))
    return outputs.new_zeros(*x.shape[:-1], outputs.shape[-1]).index_copy(-2, tokens, outputs)


def cached_first_blocks(backbone: GptcliModel, count: int, states: Tensor) -> AbstractContextManager[None]:
    """Skip the first `count` blocks, which are frozen, and use their cached output `states`."""
    return with_forwards({block: lambda x, *_, **__: states.view_as(x) for block in backbone.blocks[:count]})


def compiled_blocks(backbone: GptcliModel) -> AbstractContextManager[None]:
    return with_forwards({block: _compiled_for_training(block) for block in backbone.blocks})


def _compiled_for_training(block: nn.Module) -> Callable[..., Any]:
    """Return a `forward` that is compiled in training only. Scoring is too brief to repay compiling."""
    plain = block.forward
    compiled = partial(torch.compile(inspect.unwrap(type(block).forward)), block)
    if getattr(block, "gradient_checkpointing", False):  # it goes around the compiled code, which cannot contain it
        compiled = partial(checkpoint, compiled, use_reentrant=False)
    return lambda *inputs, **named: (compiled if block.training else plain)(*inputs, **named)


@contextmanager
def sparse_embedding_gradient(backbone: GptcliModel) -> Iterator[None]:
    """Make the gradient of tied embeddings sparse on a CPU, where a second dense table costs more."""
    embeddings: Any = backbone.get_input_embeddings()
    embeddings.sparse = backbone.output_layer().weight is embeddings.weight and embeddings.weight.device.type == "cpu"
    try:
        yield
    finally:
        embeddings.sparse = False
