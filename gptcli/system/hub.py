"""Download models and data sets from the Hugging Face Hub. The cache comes first, and no network fails in seconds."""

import logging
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from gptcli.errors import UsageError
from gptcli.system.files import TOKENIZER_FILES, WEIGHT_FILES, weight_files

log = logging.getLogger(__name__)
Dataset = Any  # datasets.Dataset, which takes a second to import
PROBE_SECONDS = 4
OUTPUT_LAYER_FILE = "output_layer.safetensors"  # for an exported classifier, whose class has no such layer
_VOCABULARY_FILES = ("tokenizer.json", "merges.txt")


class HubError(Exception):
    """A request to the Hub failed. The caller adds a hint, which depends on what it asked for."""


def could_be_hub_id(name: str) -> bool:
    """Distinguish a Hub id from a mistyped path, which should not cost a network request."""
    owner, _, rest = name.partition("/")
    is_local = bool(rest) and (owner == "runs" or Path(owner).is_dir())
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)) and not is_local


def split_revision(name: str) -> tuple[str, str | None]:
    """Split NAME@REVISION. The revision is a branch, a tag or a commit."""
    match = re.fullmatch(r"([^@]+)@(\w[\w.-]*(?:/\w[\w.-]*)*)", name)
    return (match[1], match[2]) if match else (name, None)


def could_be_hub_model(name: str) -> bool:
    return could_be_hub_id(split_revision(name)[0]) and not Path(name).exists()


def at_commit(name: str, commit: str | None) -> str:
    return f"{split_revision(name)[0]}@{commit}" if commit else name


def cached_commits(name: str) -> list[str]:
    """Return the commits of a model whose weights are on this machine."""
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    repository = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=split_revision(name)[0], repo_type="model"))
    return [folder.name for folder in sorted(repository.glob("snapshots/*")) if _has_all_weights(folder)]


@contextmanager
def requests() -> Iterator[None]:
    """Check that the Hub answers, and turn any error of its libraries into a HubError with their message."""
    from huggingface_hub.errors import LocalEntryNotFoundError

    _require_connection()
    try:
        yield
    except (HubError, UsageError):
        raise
    except Exception as error:
        cause = isinstance(error, LocalEntryNotFoundError) and error.__cause__  # it blames the connection for any error
        raise HubError(" ".join(str(cause or error).split()).rstrip(".") or type(error).__name__) from error


def _require_connection() -> None:
    """Send one short request first, as the client libraries retry for 23 seconds or wait for ever."""
    from huggingface_hub import constants, get_session

    if constants.HF_HUB_OFFLINE:
        raise HubError("HF_HUB_OFFLINE is set")
    errors: SimpleQueue[Exception | None] = SimpleQueue()

    def probe() -> None:
        try:
            get_session().head(constants.ENDPOINT, timeout=PROBE_SECONDS)
            errors.put(None)
        except Exception as error:
            errors.put(error)

    threading.Thread(target=probe, daemon=True).start()  # a thread, because no timeout covers a DNS lookup
    try:
        error = errors.get(timeout=PROBE_SECONDS)
    except Empty:
        error = TimeoutError("no answer")
    if error:
        raise HubError(f"the Hub cannot be reached ({error})")


def download_model(name: str, *, weights: bool = True) -> Path:
    """Return the folder of a Hub model, which is named after its commit. A cached copy needs no network request.

    Files are requested by name, because a mirror or a proxy may serve them without being able to list them.
    """
    for file in _VOCABULARY_FILES:
        if (cached := _cached(name, file)) and (not weights or _has_all_weights(cached.parent)):
            return cached.parent
    with requests():
        files = ("config.json", "generation_config.json", "gptcli.json", "chat_template.jinja", *TOKENIZER_FILES)
        found = [path for file in files if (path := _download(name, file))]
        if not any(path.name in _VOCABULARY_FILES for path in found):
            raise HubError("it has no tokenizer.json, and no merges.txt")
        folder = found[-1].parent
        if weights:
            _download(name, OUTPUT_LAYER_FILE)  # before the weights, whose presence marks the download as complete
            if any(_download(name, file) for file in WEIGHT_FILES):
                for shard in weight_files(folder):
                    _download(name, shard.name)
    return folder


def _has_all_weights(folder: Path) -> bool:
    files = weight_files(folder)
    return bool(files) and all(path.exists() for path in [folder / "config.json", *files])


def _cached(name: str, file: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    repository, revision = split_revision(name)
    found = try_to_load_from_cache(repository, file, revision=revision)
    return Path(found) if isinstance(found, str) else None


def _download(name: str, file: str) -> Path | None:
    """Download one file of a model. Return None if the model has no such file."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    repository, revision = split_revision(name)
    try:
        return Path(hf_hub_download(repository, file, revision=revision))
    except EntryNotFoundError as error:
        response = getattr(error.__cause__, "response", None)
        if getattr(response, "status_code", None) != 404:  # the library has this class for a lost connection too
            raise
        return None


def download_config(name: str) -> Path:
    """Download config.json alone, so that a model of the wrong kind is refused before its weights are downloaded."""
    if cached := _cached(name, "config.json"):
        return cached
    with requests():
        if (path := _download(name, "config.json")) is None:
            repository, revision = split_revision(name)
            if revision and _download(repository, "config.json"):  # a mirror's 404 does not say what is missing
                raise HubError(f'it has no branch, tag or commit "{revision}" that holds a model')
            raise HubError("the Hub has no config.json under that name")
        return path


def load_dataset(name: str, config: str | None, split: str) -> Dataset:
    """Return one split of a Hub data set. A cached copy needs no network request."""
    import datasets
    from huggingface_hub import HfApi

    with suppress(Exception), _offline():  # given no config, the library would take any cached one
        return datasets.load_dataset(name, config or "default", split=split)
    try:
        with requests():
            HfApi().dataset_info(name)  # `datasets` would hide this request's error behind one about its cache
            return datasets.load_dataset(name, config, split=split)
    except HubError:
        with suppress(Exception), _offline():  # the default config may be cached under another name
            return datasets.load_dataset(name, config, split=split)
        raise


def stream_dataset(name: str, config: str | None, split: str) -> Iterator[dict[str, Any]]:
    """Yield the rows of a Hub data set, downloading only as far as they are read."""
    import datasets

    with requests():
        yield from datasets.load_dataset(name, config, split=split, streaming=True)


@contextmanager
def _offline() -> Iterator[None]:
    """Switch both libraries to offline mode. They read HF_HUB_OFFLINE only once, when they are imported."""
    from datasets import config
    from huggingface_hub import constants

    earlier = constants.HF_HUB_OFFLINE, config.HF_HUB_OFFLINE
    constants.HF_HUB_OFFLINE = config.HF_HUB_OFFLINE = True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE, config.HF_HUB_OFFLINE = earlier
