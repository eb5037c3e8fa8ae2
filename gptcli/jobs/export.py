"""Export a model as a folder that runs without gptcli."""

import logging
from pathlib import Path

from gptcli.errors import UsageError
from gptcli.export.folder import check_folder
from gptcli.export.onnx import ONNX_FILES, check_onnx, write_onnx
from gptcli.export.transformers import FILES, check_exportable, write_transformers
from gptcli.export.upload import check_repository, upload
from gptcli.results import ExportResult
from gptcli.runs.models import find_model

log = logging.getLogger(__name__)


def export(
    model: str | Path,
    out: str | Path,
    *,
    language_model: bool = False,
    onnx: bool = False,
    precision: str | None = None,
    push_to_hub: str | None = None,
    public: bool = False,
    overwrite: bool = False,
) -> ExportResult:
    """Write a Transformers folder, or with `onnx` one that needs no torch, and keep it if it agrees with the model.

    `language_model` leaves out the head. `precision` is that of an ONNX model: "int8", the default, or "fp32".
    """
    if precision not in (None, "fp32", "int8" if onnx else "fp32") or (onnx and language_model):
        raise UsageError("--onnx exports a classifier, with --precision int8 or fp32. Any other export is in fp32.")
    stored, out, files = find_model(model), Path(out), ONNX_FILES if onnx else FILES
    log.info(stored.describe())
    with_head = stored.config.task_format is not None and not language_model
    check_onnx(stored) if onnx else check_exportable(stored, with_head)
    check_folder(stored, out, files, overwrite)
    if push_to_hub:
        check_repository(push_to_hub, public, overwrite)
    counts = write_onnx(stored, out, quantize=precision != "fp32") if onnx else {}
    architecture = "ONNX" if onnx else write_transformers(stored, with_head, out, push_to_hub)
    url = upload(out, files, push_to_hub, public) if push_to_hub else None
    return ExportResult(out=str(out), architecture=architecture, url=url, **counts)
