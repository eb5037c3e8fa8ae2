"""Downloads from the Hugging Face Hub that fail in seconds, not minutes, when there is no network."""

import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from gptcli.errors import UsageError
from gptcli.system.files import TOKENIZER_FILES, WEIGHT_FILES, has_tokenizer, weight_files

Dataset = Any  # datasets.Dataset, which takes a second to import
PROBE_SECONDS = 4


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
    """Return the folder of a Hub model. A cached copy is used as it is, without a network call.

    Files are asked for by name, because a mirror or a proxy may serve them and have no listing.
    """
    from huggingface_hub import try_to_load_from_cache

    for file in ("tokenizer.json", "merges.txt"):
        cached = try_to_load_from_cache(name, file)
        if isinstance(cached, str) and (not weights or _has_all_weights(Path(cached).parent)):
            return Path(cached).parent
    if reason := why_unreachable():
        raise HubError(reason)
    found = [path for file in ("config.json", *TOKENIZER_FILES) if (path := _download(name, file))]
    if not found or not has_tokenizer(found[-1].parent):
        raise HubError("it has no tokenizer.json, and no merges.txt")
    folder = found[-1].parent
    if weights and any(_download(name, file) for file in WEIGHT_FILES):
        for shard in weight_files(folder):
            if not shard.exists():
                _download(name, shard.name)
    return folder


def _has_all_weights(folder: Path) -> bool:
    files = weight_files(folder)
    return bool(files) and all(path.exists() for path in [folder / "config.json", *files])


def _download(name: str, file: str) -> Path | None:
    """Return None if the model has no such file."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, file))
    except Exception as error:
        if _status(error) == 404:  # not by the error's class: a mirror's 404 looks like a lost connection
            return None
        raise HubError(_explain(error)) from error


def download_config(name: str) -> Path:
    """Fetch config.json alone, so that a model of the wrong kind is refused before its weights are downloaded."""
    from huggingface_hub import try_to_load_from_cache

    if isinstance(cached := try_to_load_from_cache(name, "config.json"), str):
        return Path(cached)
    if reason := why_unreachable():
        raise HubError(reason)
    if (path := _download(name, "config.json")) is None:
        raise HubError("the Hub has no config.json under that name")
    return path


def load_dataset(name: str, config: str | None, split: str) -> Dataset:
    """Return one split of a Hub data set, from the cache if the Hub is out of reach."""
    import datasets

    reason = None if Path(name).is_dir() else why_unreachable()
    try:
        with _offline() if reason else ExitStack():
            return datasets.load_dataset(name, config, split=split)
    except Exception as error:
        raise HubError(reason or _explain(error)) from error


def stream_dataset(name: str, config: str | None, split: str) -> Iterator[dict[str, Any]]:
    """Yield the rows of a Hub data set, downloading only as far as they are read."""
    import datasets

    if not Path(name).is_dir() and (reason := why_unreachable()):
        raise HubError(reason)
    try:
        yield from datasets.load_dataset(name, config, split=split, streaming=True)
    except Exception as error:
        raise HubError(_explain(error)) from error


def upload_model(folder: Path, files: Sequence[str], name: str, *, private: bool) -> str:
    """Upload the named files in one commit, and return the model's address."""
    from huggingface_hub import HfApi

    if reason := why_unreachable():
        raise HubError(reason)
    api = HfApi()
    try:
        repository = api.create_repo(name, private=private, exist_ok=True)
        would_be_seen = private and not api.model_info(repository.repo_id).private
        if not would_be_seen:
            api.upload_folder(repo_id=repository.repo_id, folder_path=folder, allow_patterns=list(files))
    except Exception as error:
        raise HubError(_explain(error)) from error
    if would_be_seen:
        raise UsageError(f"{name} exists and is public, so nothing was uploaded. Name another, or add --public.")
    return str(repository)


@contextmanager
def _offline() -> Iterator[None]:
    """Both libraries read HF_HUB_OFFLINE once, at import, and offer no switch after that."""
    from datasets import config
    from huggingface_hub import constants

    earlier = constants.HF_HUB_OFFLINE, config.HF_HUB_OFFLINE
    constants.HF_HUB_OFFLINE = config.HF_HUB_OFFLINE = True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE, config.HF_HUB_OFFLINE = earlier


def _status(error: BaseException) -> int | None:
    for link in (error, error.__cause__):
        if status := getattr(getattr(link, "response", None), "status_code", None):
            return status
    return None


def _explain(error: BaseException) -> str:
    if status := _status(error):
        return f"the Hub answered {status}"
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
