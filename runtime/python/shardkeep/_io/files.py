"""Finds the safetensors that `weights=` names: a file, an index, a folder or a model on the Hub."""

import os
import re
from pathlib import Path

from .._native import Error, read_index
from . import safetensors

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def find(weights: str | os.PathLike[str]) -> dict[str, safetensors.Loader]:
    path = Path(weights).expanduser()
    if path.exists():
        if not (found := safetensors.find(path)) and path.is_dir():
            raise Error(f"{path} has neither {_SINGLE} nor {_INDEX}; convert the weights to safetensors")
        return found
    if (
        isinstance(weights, str)
        and _HUB_NAME.fullmatch(weights)
        and path.suffix not in (".safetensors", ".json")
    ):
        return safetensors.find(_download(weights))
    raise Error(f"the weights {path} do not exist; give a folder, a safetensors file or a name on the Hub")


def _download(name: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError
    except ImportError:
        raise Error(f"there is no folder {name}; to get it from the Hub, install huggingface_hub") from None

    def fetch(file: str) -> Path:
        return Path(hf_hub_download(name, file))

    try:
        try:
            return fetch(_SINGLE)
        except EntryNotFoundError:
            index = fetch(_INDEX)
        for file in sorted(set(read_index(index).values())):
            fetch(file)
        return index
    except Error:
        raise
    except Exception as error:  # The Hub's client raises the errors of whichever HTTP library it uses.
        raise Error(f"there is no folder {name}, and the Hub gave no safetensors for it: {error}") from error
