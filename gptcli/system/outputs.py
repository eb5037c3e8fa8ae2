"""The rule for every file that a command writes outside its own run folder."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from gptcli.errors import UsageError


def check_output(
    path: Path, flag: str, suffixes: Sequence[str], inputs: Iterable[Path] = (), overwrite: bool = False
) -> None:
    """Refuse to replace an existing file without `overwrite`, or an input even with it. Call it before slow work."""
    if path.suffix.lower() not in suffixes:
        raise UsageError(f"Cannot tell which file type to write to {path}. End its name in {' or '.join(suffixes)}.")
    if path.is_dir():
        raise UsageError(f"{path} is a folder. Name a file to write.")
    nearest = next(folder for folder in path.parents if folder.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UsageError(f"Cannot write {path}: {nearest} is not a folder that you may write in. Choose another place.")
    if not path.exists():
        return
    for source in filter(Path.exists, inputs):
        if any(map(source.samefile, [path, *path.resolve().parents])):  # a folder of classes is an input too
            raise UsageError(f"{flag} {path} is an input file, which gptcli never overwrites. Name another file.")
    if not overwrite and path.stat().st_size:
        raise UsageError(f"{path} already exists. Name another file, or add --overwrite to replace it.")
