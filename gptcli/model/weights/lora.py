"""LoRA (Hu et al. 2021), through PEFT: each linear layer W stays as it is, and a low-rank B·A is trained beside it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gptcli.model.config import GptcliConfig
from gptcli.model.fast.lora import LoraKernel
from gptcli.model.heads import TaskModel, task_model_class
from gptcli.model.weights.transfer import depth_of, embeddings_key, grow_output_layer, with_new_rows, without_weights

_SCALE = 2  # of B·A


def add_lora(model: TaskModel, rank: int, task_ids: Sequence[int], frozen_layers: int = 0) -> None:
    """Leave only the low-rank matrices, the head and the task tokens' embeddings to be trained."""
    from peft import LoraConfig, inject_adapter_in_model

    backbone = model.transformer
    layers = [name for name, layer in backbone.named_modules() if isinstance(layer, nn.Linear) and name != "lm_head"]
    if frozen_layers:
        layers = [name for name in layers if depth_of(name, model.config) >= frozen_layers]
    backbone.requires_grad_(False)
    if layers:
        inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=_SCALE * rank, target_modules=layers), backbone)
    for name in layers if model.config.kernels else []:
        lora: Any = backbone.get_submodule(name)
        if type(lora.base_layer).forward is nn.Linear.forward:  # a subclass may compute something else
            lora.forward = LoraKernel(lora.base_layer, lora.lora_A.default, lora.lora_B.default, _SCALE)
    if not task_ids:
        return

    # The table is frozen, so its three rows for the task tokens are trained as copies that stand in for them.
    table: Any = model.get_input_embeddings()
    model.register_parameter("task_embeddings", nn.Parameter(table.weight[list(task_ids)].clone()))

    def stand_in(module: nn.Module, inputs: tuple[Tensor], embedded: Tensor) -> Tensor:
        rows = model.get_parameter("task_embeddings") * getattr(table, "embed_scale", 1)
        for token, row in zip(task_ids, rows, strict=True):
            embedded = torch.where(inputs[0][..., None] == token, row, embedded)
        return embedded

    table.register_forward_hook(stand_in)


def merge_lora(
    config: GptcliConfig, base: dict[str, Tensor], trained: dict[str, Tensor], task_ids: Sequence[int], known: int
) -> dict[str, Tensor]:
    """Return the weights of a plain model: W + B·A. `known` is the size of the base model's own tokenizer."""
    weights = {key: tensor for key, tensor in base.items() if depth_of(key, config) < config.n_layer}
    weights["score.weight"] = trained["score.weight"]
    if "task_embeddings" in trained:
        new_tokens = range(known, max(known, max(task_ids) + 1))
        key = embeddings_key(without_weights(task_model_class(config), config))
        grow_output_layer(weights, new_tokens)
        weights[key] = with_new_rows(weights[key], new_tokens, torch.zeros(weights[key].shape[1]))
        weights[key][list(task_ids)] = trained["task_embeddings"]
    for name in (name.removesuffix(".lora_A.default.weight") for name in trained if ".lora_A." in name):
        a, b = (trained[f"{name}.lora_{letter}.default.weight"] for letter in "AB")
        weights[f"{name}.weight"] = weights[f"{name}.weight"].float() + _SCALE * b @ a
    return weights


def merge_in_place(model: TaskModel) -> None:
    """Turn a model that has no task tokens into a plain one."""
    for name, layer in list(model.named_modules()):
        if hasattr(layer, "base_layer"):
            lora: Any = layer
            lora.merge()
            model.set_submodule(name, lora.base_layer)
    model.config.update(dict.fromkeys(("lora_rank", "base_model", "base_commit", "base_fingerprint")))
