"""Finds the safetensors that `weights=` names: a file, an index, a folder or a model on the Hub."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path

from .._native import Error
from .safetensors import Entry, entries

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def find(weights: str | os.PathLike[str]) -> dict[str, Entry]:
    path = Path(weights).expanduser()
    if path.is_dir():
        path = _pick(path)
    if path.exists():
        return _open(path, path.parent.joinpath)
    if (
        isinstance(weights, str)
        and _HUB_NAME.fullmatch(weights)
        and path.suffix not in (".safetensors", ".json")
    ):
        return _from_hub(weights)
    raise Error(f"the weights {path} do not exist; give a folder, a safetensors file or a name on the Hub")


def _pick(folder: Path) -> Path:
    for pattern in (_SINGLE, _INDEX, "*.safetensors.index.json", "*.safetensors"):
        if len(found := list(folder.glob(pattern))) == 1:
            return found[0]
    raise Error(
        f"{folder} has neither {_SINGLE} nor {_INDEX}; name the file, or convert the weights to safetensors"
    )


def _open(path: Path, fetch: Callable[[str], Path]) -> dict[str, Entry]:
    if path.suffix != ".json":
        return entries(path)
    try:
        homes: dict[str, str] = dict(json.loads(path.read_bytes())["weight_map"])
        files = sorted({os.fspath(file) for file in homes.values()})
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise Error(f"{path} is not an index of safetensors files: {error!r}") from error
    found = {file: entries(fetch(file)) for file in files}
    for name, file in homes.items():
        if name not in found[file]:
            raise Error(f"{path} says that {name} is in {file}, but it is not; copy or download both again")
    return {name: found[file][name] for name, file in homes.items()}


def _from_hub(name: str) -> dict[str, Entry]:
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError
    except ImportError:
        raise Error(f"there is no folder {name}; to get it from the Hub, install huggingface_hub") from None

    def fetch(file: str) -> Path:
        return Path(hf_hub_download(name, file))

    try:
        try:
            first = fetch(_SINGLE)
        except EntryNotFoundError:
            first = fetch(_INDEX)
        return _open(first, fetch)
    except Error:
        raise
    except Exception as error:  # The Hub's client raises the errors of whichever HTTP library it uses.
        raise Error(f"there is no folder {name}, and the Hub gave no safetensors for it: {error}") from error
