"""Downloads from the Hugging Face Hub that fail in seconds, not minutes, when there is no network."""

import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

Dataset = Any  # datasets.Dataset, which takes a second to import
PROBE_SECONDS = 4
_SMALL_FILES = ["config.json", "tokenizer*.json", "special_tokens_map.json", "vocab.json", "merges.txt"]
_WEIGHT_FILES = (["model*.safetensors", "model.safetensors.index.json"], ["pytorch_model.bin"])


class HubError(Exception):
    """Something could not be had from the Hub. Callers add the way out, which depends on what it was."""


def could_be_hub_id(name: str) -> bool:
    """Tell a Hub id from a mistyped path, which should not cost a network call."""
    owner, _, rest = name.partition("/")
    is_local = bool(rest) and (owner == "runs" or Path(owner).is_dir())
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)) and not is_local


def why_unreachable() -> str | None:
    """Return None if the Hub answers. The client libraries retry for 23 s or wait for ever, so ask once first."""
    from huggingface_hub import constants, get_session

    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set"
    answered = threading.Event()

    def ask() -> None:
        with suppress(Exception):
            get_session().head(constants.ENDPOINT, timeout=PROBE_SECONDS)
            answered.set()

    probe = threading.Thread(target=ask, daemon=True)  # a thread, because no timeout covers a DNS lookup
    probe.start()
    probe.join(PROBE_SECONDS)
    return None if answered.is_set() else "the Hub cannot be reached"


def download_model(name: str, *, weights: bool = True) -> Path:
    """Return the folder of a Hub model. A cached copy is used as it is, without a network call."""
    from huggingface_hub import snapshot_download

    def is_whole(folder: Path) -> bool:
        has_tokenizer = (folder / "tokenizer.json").exists() or (folder / "merges.txt").exists()
        has_weights = any(any(folder.glob(patterns[0])) for patterns in _WEIGHT_FILES)
        return has_tokenizer and (not weights or (has_weights and (folder / "config.json").exists()))

    with suppress(Exception):
        cached = Path(snapshot_download(name, allow_patterns=_SMALL_FILES, local_files_only=True))
        if is_whole(cached):
            return cached
    if reason := why_unreachable():
        raise HubError(reason)
    try:
        for patterns in _WEIGHT_FILES if weights else ([],):
            folder = Path(snapshot_download(name, allow_patterns=_SMALL_FILES + patterns))
            if is_whole(folder):
                break
    except Exception as error:
        raise HubError(_explain(error)) from error
    return folder


def download_config(name: str) -> Path:
    """Fetch config.json alone, so that a model of the wrong kind is refused before its weights are downloaded."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if isinstance(cached := try_to_load_from_cache(name, "config.json"), str):
        return Path(cached)
    if reason := why_unreachable():
        raise HubError(reason)
    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:
        raise HubError(_explain(error)) from error


def load_dataset(name: str, config: str | None, split: str) -> Dataset:
    """Return one split of a Hub data set, from the cache if the Hub is out of reach."""
    import datasets

    reason = None if Path(name).is_dir() else why_unreachable()
    try:
        with _offline() if reason else ExitStack():
            return datasets.load_dataset(name, config, split=split)
    except Exception as error:
        raise HubError(reason or _explain(error)) from error


def upload_model(folder: Path, files: Sequence[str], name: str, *, private: bool) -> str:
    """Upload the named files in one commit, and return the model's address."""
    from huggingface_hub import HfApi

    if reason := why_unreachable():
        raise HubError(reason)
    try:
        repository = HfApi().create_repo(name, private=private, exist_ok=True)
        HfApi().upload_folder(repo_id=repository.repo_id, folder_path=folder, allow_patterns=list(files))
    except Exception as error:
        raise HubError(_explain(error)) from error
    return str(repository)


@contextmanager
def _offline() -> Iterator[None]:
    # Both libraries read HF_HUB_OFFLINE once, at import, and offer no switch after that.
    with (
        mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True),
        mock.patch("datasets.config.HF_HUB_OFFLINE", True),
    ):
        yield


def _explain(error: BaseException) -> str:
    for link in (error, error.__cause__):
        if status := getattr(getattr(link, "response", None), "status_code", None):
            return f"the Hub answered {status}"
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
