"""Downloads from the Hugging Face Hub that fail in seconds, not minutes, when there is no network."""

import logging
import re
import ssl
import threading
import urllib.parse
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from gptcli.errors import UsageError
from gptcli.system.files import TOKENIZER_FILES, WEIGHT_FILES, weight_files

log = logging.getLogger(__name__)
Dataset = Any  # datasets.Dataset, which takes a second to import
PROBE_SECONDS = 4
OUTPUT_LAYER_FILE = "output_layer.safetensors"  # of an exported classifier, whose stock class has no place for it
_MARKS_OF_A_TOKENIZER = ("tokenizer.json", "merges.txt")
_LOG_IN = "log in with `hf auth login`"


class HubError(Exception):
    """Something could not be had from the Hub. Callers add the way out, which depends on what it was."""


def could_be_hub_id(name: str) -> bool:
    """Tell a Hub id from a mistyped path, which should not cost a network call."""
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


def why_unreachable() -> str | None:
    """Return None if the Hub answers. The client libraries retry for 23 s or wait for ever, so ask once first."""
    from huggingface_hub import constants, get_session

    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set"
    faults: SimpleQueue[Exception | None] = SimpleQueue()

    def ask() -> None:
        try:
            get_session().head(constants.ENDPOINT, timeout=PROBE_SECONDS)
            faults.put(None)
        except Exception as error:
            faults.put(error)

    threading.Thread(target=ask, daemon=True).start()  # a thread, because no timeout covers a DNS lookup
    try:
        fault = faults.get(timeout=PROBE_SECONDS)
    except Empty as no_answer:
        fault = no_answer
    if fault is None:
        return None
    if certificate := _certificate_fault(fault):
        return certificate
    address = urllib.parse.urlsplit(constants.ENDPOINT)
    proxies = {address.scheme, "all"} & urllib.request.getproxies().keys()
    if proxies and not urllib.request.proxy_bypass(address.netloc):
        variable = f"{max(proxies).upper()}_PROXY"  # its value is not shown, as it may hold a password
        return f"the Hub cannot be reached through the proxy ({str(fault) or 'no answer'}). Check {variable}"
    return "the Hub cannot be reached"


def _require_hub() -> None:
    if reason := why_unreachable():
        raise HubError(reason)


def download_model(name: str, *, weights: bool = True) -> Path:
    """Return the folder of a Hub model, which is named for its commit. A cached copy needs no network call.

    Files are asked for by name, because a mirror or a proxy may serve them and have no listing.
    """
    for file in _MARKS_OF_A_TOKENIZER:
        if (cached := _cached(name, file)) and (not weights or _has_all_weights(cached.parent)):
            return cached.parent
    _require_hub()
    files = ("config.json", "generation_config.json", "chat_template.jinja", *TOKENIZER_FILES)
    found = [path for file in files if (path := _download(name, file))]
    if not any(path.name in _MARKS_OF_A_TOKENIZER for path in found):
        raise HubError("it has no tokenizer.json, and no merges.txt")
    folder = found[-1].parent
    if not weights:
        return folder
    _download(name, OUTPUT_LAYER_FILE)
    if any(_download(name, file) for file in WEIGHT_FILES):
        for shard in weight_files(folder):
            if not shard.exists():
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
    """Return None if the model has no such file."""
    from huggingface_hub import hf_hub_download

    repository, revision = split_revision(name)
    try:
        return Path(hf_hub_download(repository, file, revision=revision))
    except Exception as error:
        # By the status and not by the error's class: a mirror's 404 looks like a lost connection.
        if _status(error) == 404 and not _refusal(error):
            return None
        raise HubError(_explain(error)) from error


def download_config(name: str) -> Path:
    """Fetch config.json alone, so that a model of the wrong kind is refused before its weights are downloaded."""
    if cached := _cached(name, "config.json"):
        return cached
    _require_hub()
    if (path := _download(name, "config.json")) is None:
        raise HubError("the Hub has no config.json under that name")
    return path


def load_dataset(name: str, config: str | None, split: str) -> Dataset:
    """Return one split of a Hub data set, from the cache if the Hub does not answer."""
    import datasets

    reason = None if Path(name).is_dir() else why_unreachable()
    try:
        with _offline() if reason else nullcontext():
            return datasets.load_dataset(name, config, split=split)
    except Exception as error:
        raise HubError(reason or _explain(error)) from error


def stream_dataset(name: str, config: str | None, split: str) -> Iterator[dict[str, Any]]:
    """Yield the rows of a Hub data set, downloading only as far as they are read."""
    import datasets

    if not Path(name).is_dir():
        _require_hub()
    try:
        yield from datasets.load_dataset(name, config, split=split, streaming=True)
    except Exception as error:
        raise HubError(_explain(error)) from error


def upload_model(folder: Path, files: Sequence[str], name: str, *, private: bool) -> str:
    """Upload the named files in one commit, and return the model's address."""
    from huggingface_hub import HfApi

    _require_hub()
    api = HfApi()
    try:
        repository = api.create_repo(name, private=private, exist_ok=True)
        is_private = api.model_info(repository.repo_id).private
        would_be_seen = private and not is_private
        if not would_be_seen:
            api.upload_folder(repo_id=repository.repo_id, folder_path=folder, allow_patterns=list(files))
    except Exception as error:
        raise HubError(_explain(error)) from error
    if would_be_seen:
        raise UsageError(f"{name} exists and is public, so nothing was uploaded. Name another, or add --public.")
    if is_private and not private:  # opening it would also publish all that it held before
        log.warning(f"{name} was already private, and still is. To make it public, go to {repository}/settings.")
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


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _status(error: BaseException) -> int | None:
    for link in (error, error.__cause__):
        if status := getattr(getattr(link, "response", None), "status_code", None):
            return status
    return None


def _refusal(error: BaseException) -> str | None:
    """Say why the Hub gives nothing of a repository, where its library can tell."""
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

    for cause in _causes(error):
        if isinstance(cause, GatedRepoError):
            return f"it is gated. Accept its terms on its page on the Hub, and {_LOG_IN}"
        if isinstance(cause, RepositoryNotFoundError):
            return f"the Hub has nothing of that name that you may see. Check the spelling or, if private, {_LOG_IN}"
        if isinstance(cause, RevisionNotFoundError):
            return "it has no such revision. After the @ comes one of its branches, tags or commits"
    return None


def _certificate_fault(error: BaseException) -> str | None:
    for cause in _causes(error):
        if isinstance(cause, ssl.SSLCertVerificationError):
            return (
                f"the Hub's certificate is not trusted ({getattr(cause, 'verify_message', cause)}). "
                "If your network inspects HTTPS, set SSL_CERT_FILE to the file of its certificates"
            )
    return None


def _explain(error: BaseException) -> str:
    from huggingface_hub.errors import LocalEntryNotFoundError

    if known := _refusal(error) or _certificate_fault(error):
        return known
    status = _status(error)
    if status in (401, 403):
        return f"the Hub answered {status}. Check the name, and {_LOG_IN} with a token that allows this"
    if status == 407:
        return "the proxy wants a name and a password (407). Put them in HTTPS_PROXY"
    if status:
        return f"the Hub answered {status}"
    if any(isinstance(cause, LocalEntryNotFoundError) for cause in _causes(error)):
        return "the Hub did not send its files, and they are not in the cache"
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
