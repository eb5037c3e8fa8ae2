"""Export a classifier as an ONNX model, with the programs in runtime/ that run and serve it.

Axes: B rows, K the sequences of a row (two for a similarity pair), P the prompt's start, L the tokens after it.
"""

import runpy
import shutil
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from gptcli.data.tasks.formats import Special, room_for_text
from gptcli.data.tasks.inputs import max_characters
from gptcli.errors import UsageError
from gptcli.export.folder import staging
from gptcli.export.verify import export_failed, verify_onnx
from gptcli.model import ngrams
from gptcli.model.heads import TaskModel
from gptcli.runs.models import StoredModel
from gptcli.runs.saving import model_card
from gptcli.scoring.predictions import nearest_similarity
from gptcli.system.files import write_json, write_text

ONNX_FILES: tuple[str, ...] = ("model.onnx", "model.onnx.data", "classifier.json", "tokenizer.json", "README.md")
ONNX_FILES += ("classifier.py", "serve.py", "requirements.txt", "ngrams.py", ngrams.NGRAMS_FILE)
# An export may be installed years later, so each package has an upper bound.
_REQUIREMENTS = "fastapi>=0.115,<1\nnumpy>=2,<3\nonnxruntime>=1.23,<2\npydantic>=2.9,<3\n"
_REQUIREMENTS += "tokenizers>=0.23.3,<0.24\nuvicorn>=0.30,<1\n"


def check_onnx(stored: StoredModel) -> None:
    if not all(map(find_spec, ("onnx", "onnx_ir", "onnxruntime"))):
        raise UsageError("--onnx needs three more packages. To install them: pip install onnx onnx-ir onnxruntime")
    if stored.task.format == "multiple-choice":
        raise UsageError(f"{stored.name} chooses among answers, which --onnx does not cover. Use `gptcli predict`.")


def write_onnx(stored: StoredModel, out: Path, quantize: bool) -> dict[str, int]:
    """Write and verify the export. Return how many predictions were compared with the run's, and how many changed."""
    with staging(out, ONNX_FILES) as folder:
        stored.tokenizer.save(folder, stored.max_length, stored.task.format)
        graph = _Graph(stored.task_model().eval(), stored.tokenizer.template.opening, stored.centroids(), quantize)
        try:
            _write_graph(graph, 1 + (stored.task.format == "similarity"), folder / "model.onnx", quantize)
        except (RuntimeError, TypeError, ValueError) as error:
            raise export_failed(stored, f"ONNX cannot express it ({str(error).partition(chr(10))[0]})") from error
        write_json(folder / "classifier.json", _runtime_config(stored, graph.prefix))
        files = [Path(__file__).with_name("runtime") / name for name in ("classifier.py", "serve.py")]
        files += [Path(ngrams.__file__), stored.folder / ngrams.NGRAMS_FILE] if stored.config.blends_ngrams else []
        for file in files:
            shutil.copyfile(file, folder / file.name)
        write_text(folder / "requirements.txt", _REQUIREMENTS)
        write_text(folder / "README.md", model_card(stored.config, stored.run, onnx=True))
        return verify_onnx(runpy.run_path(str(folder / "classifier.py"))["Classifier"](folder), stored, quantize)


def _runtime_config(stored: StoredModel, prefix: int) -> dict[str, Any]:
    task, template = stored.task, stored.tokenizer.template
    config: dict[str, Any] = {"format": task.format, "labels": task.labels, "multi_label": task.is_multi_label}
    config |= {key: getattr(stored.config, key) for key in ("out_of_scope_threshold", "blends_ngrams")}
    config |= {"long_text": stored.long_text, "max_characters": max_characters(stored.max_length)}
    config["max_text_tokens"] = room_for_text(task.format, Special(*template), stored.max_length)
    return config | template._replace(opening=template.opening[prefix:])._asdict()


class _Graph(nn.Module):
    """What ONNX traces: the model's own layers and head, after the prompt's start, whose keys and values are stored."""

    @torch.no_grad()
    def __init__(self, model: TaskModel, opening: tuple[int, ...], centroids: Tensor | None, quantize: bool) -> None:
        super().__init__()
        # Every graph has the same outputs. Without centroids there is no threshold, so the similarity is not read.
        self.centroids = torch.ones(1, model.score.in_features) if centroids is None else centroids
        self.model, self.cached, table = model, [], model.get_input_embeddings()
        self.prefix = len(opening) if model.transformer.attends_flat and model.config.pooling == "last" else 0
        if self.prefix:
            cache = model.transformer(torch.tensor([opening]), use_cache=True).cache
            self.cached = [(layer.keys, layer.values) for layer in cache.layers]
        self.table = table(torch.arange(model.config.vocab_size))  # with any scale that the model applies
        self.scales = self.table.abs().amax(dim=1, keepdim=True).clamp_min(1e-12) / 127 if quantize else None
        if self.scales is not None:
            self.table = (self.table / self.scales).round().to(torch.int8)

    def forward(self, input_ids: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Map right-padded tokens, (B, K, L), and their number, (B,), to logits and the out-of-scope similarity."""
        rows, sequences, length = input_ids.shape
        ids = input_ids.flatten(0, 1)
        embeddings = self.table[ids] if self.scales is None else self.table[ids].float() * self.scales[ids]
        cache: Any = DynamicCache() if self.prefix else None
        for layer, stored in enumerate(self.cached):
            cache.update(*(tensor.expand(rows * sequences, -1, -1, -1) for tensor in stored), layer)
        mask = ids.new_ones(rows * sequences, self.prefix + length)  # no token attends to the padding after it
        hidden = self.model.transformer.hidden_states(embeddings, mask, None, cache)[-1].flatten(0, 1)
        indices = torch.arange(rows * sequences * length).view(rows, sequences, length)
        indices = indices.masked_fill(torch.arange(length) >= lengths[:, None, None], -1)
        vectors = self.model.pool(hidden, indices)
        return self.model.head(vectors, indices[..., 0] >= 0), nearest_similarity(vectors.sum(dim=1), self.centroids)


def _write_graph(graph: _Graph, sequences: int, path: Path, quantize: bool) -> None:
    """Trace the graph. To `quantize` is to store the layers' weights in 8 bits, with a scale for every 32."""
    import onnx

    with patch("logging.basicConfig"):  # which this module calls, so that every library would log to the terminal
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    traced = path.with_name("traced") / path.name
    traced.parent.mkdir()
    example = (torch.ones(2, sequences, 3, dtype=torch.long), torch.tensor([3, 2]))
    inputs = {"input_ids": {0: "rows", 2: "length"}, "lengths": {0: "rows"}}
    outputs = {"logits": {0: "rows"}, "similarity": {0: "rows"}}
    names: dict[str, Any] = {"input_names": [*inputs], "output_names": [*outputs], "dynamic_axes": inputs | outputs}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():  # `verify_onnx` checks what they warn of
        torch.onnx.export(graph.eval(), example, str(traced), dynamo=False, opset_version=20, **names)
    model = onnx.load(traced)
    if quantize:
        quantizer = MatMulNBitsQuantizer(model, bits=8, block_size=32, is_symmetric=True, accuracy_level=4)
        quantizer.process()
        model = quantizer.model.model
    is_large = sum(len(tensor.raw_data) for tensor in model.graph.initializer) > 2**30  # one file holds under 2 GB
    onnx.save(model, path, save_as_external_data=is_large, location=f"{path.name}.data")
