"""The folder of an export: what it may replace, and how it is written only if every file is good."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from gptcli.errors import UsageError
from gptcli.runs.models import StoredModel
from gptcli.runs.start import refuse_writing_over
from gptcli.system.files import fingerprint, naming_failed_writes, scratch_folder, seal_files
from gptcli.system.outputs import check_output
from gptcli.system.windows import rename

# Left beside an export, any of these could make a program load something other than the model that was verified.
MODEL_FILES: tuple[str, ...] = ("config.json", "model.safetensors*", "model-*.safetensors", "pytorch_model*")
MODEL_FILES += ("adapter_config.json", "adapter_model.*", "added_tokens.json", "special_tokens_map.json")
MODEL_FILES += ("chat_template.jinja", "vocab.json", "merges.txt", "tokenizer.model", "gptcli.json", "model.onnx*")


def check_folder(stored: StoredModel, out: Path, files: Sequence[str], overwrite: bool) -> None:
    """Refuse an `out` in which writing these `files` would lose something of the user's."""
    refuse_writing_over(stored, out)
    if out.is_file() or (out / "run.json").exists():
        raise UsageError(f"{out} is a file or a run folder. Use another --out.")
    if others := [path for pattern in MODEL_FILES for path in out.glob(pattern) if path.name not in files]:
        raise UsageError(f"{others[0]} is another model's, and would change the export. Move it, or use another --out.")
    if (card := out / "README.md").exists() and b"made with gptcli" not in card.read_bytes():
        raise UsageError(f"{card} is not an export's, and even --overwrite keeps it. Move it, or use another --out.")
    for path in map(out.joinpath, files):
        check_output(path, "--out", [path.suffix], overwrite=overwrite)


@contextmanager
def staging(out: Path, files: Sequence[str]) -> Iterator[Path]:
    """Yield a scratch folder. If the block succeeds, its `files` take the place of those in `out`."""
    nearest = next(folder for folder in (out, *out.parents) if folder.exists())
    scratch = nearest / f".partial-export-{fingerprint(str(out.resolve()))}"
    with naming_failed_writes(out, "or use another --out", unnamed=files[0]), scratch_folder(scratch):
        yield scratch
        seal_files(scratch)
        out.mkdir(parents=True, exist_ok=True)
        for name in files:
            if (scratch / name).exists():
                rename(scratch / name, out / name)
            else:
                (out / name).unlink(missing_ok=True)  # it belonged to an earlier export
