"""File helpers: atomic writes, fingerprints and checksums, the cache folder, and the files of a stored model."""

import errno
import glob
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from safetensors import SafetensorError

from gptcli.errors import RunError, UsageError
from gptcli.system.windows import rename

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
# The file that marks a tokenizer as present comes last, so that a download which was cut short never looks whole.
TOKENIZER_FILES = ("tokenizer_config.json", "special_tokens_map.json", "vocab.json", "merges.txt", "tokenizer.json")
# In order of preference. An index names the shards of a large model.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def flush_to_disk(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Write a file atomically: yield a scratch path that replaces `path` only if the block succeeds."""
    _remove_leftovers(path)
    scratch = path.with_name(f".{os.getpid()}-{uuid.uuid4().hex[:4]}.partial.{path.name}")
    try:
        yield scratch
        flush_to_disk(scratch)
        rename(scratch, path)
    except OSError as error:
        if error.errno in _DISK_FULL:
            error.filename = str(path)  # a failed write names no file by itself
        raise
    finally:
        scratch.unlink(missing_ok=True)


def _remove_leftovers(path: Path) -> None:
    """Remove the scratch files that killed processes left while they were writing `path`."""
    for scratch in path.parent.glob(f".*.partial.{glob.escape(path.name)}"):
        writer = scratch.name[1:].partition("-")[0]
        if not (writer.isdecimal() and psutil.pid_exists(int(writer))):
            with suppress(OSError):
                scratch.unlink()


@contextmanager
def scratch_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder. Whatever the block does not move out of it is removed."""
    shutil.rmtree(path, ignore_errors=True)  # what a killed process left
    try:
        path.mkdir(parents=True)
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


def seal_files(scratch: Path) -> None:
    """Give the files of a scratch folder the usual permissions and flush them, before they are moved into place."""
    usual_mode = scratch.stat().st_mode & 0o666
    for file in filter(Path.is_file, scratch.rglob("*")):
        file.chmod(usual_mode)  # safetensors writes for the owner alone
        flush_to_disk(file)


@contextmanager
def naming_failed_writes(folder: Path, hint: str, unnamed: str = "") -> Iterator[None]:
    """Turn a failed write into a RunError that names the file in `folder`, or `unnamed` if the error names none."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        file = folder / Path(getattr(error, "filename", None) or unnamed).name
        cause = getattr(error, "strerror", None) or error
        raise RunError(f"Cannot write {file}: {cause}. Free some disk space, {hint}.") from error


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="\n")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def refuse_lfs_pointer(path: Path) -> None:
    with suppress(OSError), path.open("rb") as file:  # whoever reads the file explains why it cannot be read
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise UsageError(f"{path} is a Git LFS pointer, not the file itself. Fetch that with `git lfs pull`.")


def read_json(path: Path) -> Any:
    refuse_lfs_pointer(path)
    return json.loads(path.read_text(encoding="utf-8-sig"))


def read_versioned(path: Path, newest_version: int) -> dict[str, Any]:
    """Read the JSON object that describes a folder of gptcli's. A ValueError means that it is damaged."""
    values = read_json(path)
    if not isinstance(values, dict) or not isinstance(version := values.get("format_version"), int):
        raise ValueError("it has no format version")
    if version > newest_version:
        raise UsageError(f"{path.parent} has format version {version}, which needs a newer gptcli.")
    return values


def with_checksum(values: dict[str, Any], data: Path | None = None) -> dict[str, Any]:
    """Set the checksum of the other values and of any `data` file. Values that are intact come back unchanged."""
    content = {key: value for key, value in values.items() if key != "checksum"}
    return content | {"checksum": fingerprint([content, file_fingerprint(data)] if data else content)}


def fingerprint(value: Any) -> str:
    """Return a short hash of anything that JSON can hold."""
    return bytes_fingerprint(json.dumps(value, sort_keys=True).encode())


def bytes_fingerprint(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def file_fingerprint(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def cache_folder(kind: str) -> Path:
    """Return a subfolder of gptcli's cache, which is GPTCLI_CACHE, or else a folder in Hugging Face's cache."""
    default_home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "huggingface"
    root = os.environ.get("GPTCLI_CACHE") or Path(os.environ.get("HF_HOME") or default_home) / "gptcli"
    folder = Path(root).expanduser() / kind
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def weight_files(folder: Path) -> list[Path]:
    """Return the files that should hold a folder's weights. A shard that the index names may be missing."""
    for name in WEIGHT_FILES:
        if (folder / name).exists():
            return _shards(folder / name) if name.endswith(".json") else [folder / name]
    return sorted(folder.glob("model-*.safetensors"))


def _shards(index: Path) -> list[Path]:
    try:
        names = read_json(index)["weight_map"].values()
        return sorted({index.with_name(name) for name in names})
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"{index} is damaged: it does not list the files of the weights.") from error
