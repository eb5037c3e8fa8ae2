"""Upload an export to the Hugging Face Hub, in one commit that leaves no file of an earlier model."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi

from gptcli.errors import UsageError
from gptcli.export.folder import MODEL_FILES
from gptcli.system import hub

log = logging.getLogger(__name__)


def check_repository(name: str, public: bool, overwrite: bool) -> None:
    """Refuse a repository that is public or has files, unless that was allowed."""
    try:
        with hub.requests():
            repository = name if "/" in name else f"{HfApi().whoami()['name']}/{name}"
            info = HfApi().model_info(repository) if HfApi().repo_exists(repository) else None
    except hub.HubError as error:
        raise UsageError(f"Cannot upload to {name}: {error}.") from error
    if info is None:
        return
    if not (public or info.private):
        raise UsageError(f"{name} exists and is public. Name another repository, or add --public.")
    if not overwrite and (files := [file.rfilename for file in info.siblings or [] if file.rfilename[0] != "."]):
        raise UsageError(f"{name} already has {files[0]}. Name another repository, or add --overwrite.")
    if public and info.private:  # opening it would also publish all that it held before
        log.warning(f"{name} is private, and stays so. You can make it public in its settings on the Hub.")


def upload(folder: Path, files: Sequence[str], name: str, public: bool) -> str:
    """Upload the named files, and return the repository's address."""
    patterns: dict[str, Any] = {"allow_patterns": list(files), "delete_patterns": [*files, *MODEL_FILES, "onnx/model*"]}
    try:
        with hub.requests():
            url = HfApi().create_repo(name, private=not public, exist_ok=True)
            HfApi().upload_folder(repo_id=url.repo_id, folder_path=folder, **patterns)
    except hub.HubError as error:
        raise UsageError(f"The export is in {folder}, but it could not be uploaded: {error}.") from error
    return str(url)
