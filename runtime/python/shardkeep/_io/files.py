"""Finds what `weights=` names, and where `save()` writes: on this machine, in a bucket or on the Hub."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .._native import (
    Bucket,
    Error,
    is_bucket,
    local_path,
    publish_folder,
    read_index,
    stage_folder,
    upload_folder,
)

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def local(path: str | os.PathLike[str]) -> Path:
    """Expands `~`, and refuses a URL."""
    return local_path(os.path.expanduser(path))


def destination(folder: str | os.PathLike[str]) -> str:
    """A bucket's URL, or else a local path."""
    return os.fspath(folder if is_bucket(os.fspath(folder)) else local(folder))


@contextlib.contextmanager
def replacing(destination: str) -> Iterator[Path]:
    """An empty folder, whose files then replace those of the destination."""
    if is_bucket(destination):
        with tempfile.TemporaryDirectory(prefix="shardkeep-save-") as temporary:
            yield Path(temporary)
            upload_folder(Path(temporary), destination)
        return
    path = Path(destination)
    staging = stage_folder(path)
    try:
        # PEFT updates the model card that it finds.
        if (path / "README.md").is_file():
            shutil.copy(path / "README.md", staging)
        yield staging
        publish_folder(path)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


@contextlib.contextmanager
def beside(source: Path | Bucket, weights: str | os.PathLike[str], name: str) -> Iterator[Path]:
    """Where a small file that goes with the weights can be read, if they have it."""
    if isinstance(source, Path):
        yield (source if source.is_dir() else source.parent) / name
        return
    url = os.fspath(weights).rstrip("/")
    is_file = url.count("/") > 2 and source.size(url)
    url = f"{url.rpartition('/')[0] if is_file else url}/{name}"
    with tempfile.TemporaryDirectory() as temporary:
        if size := source.size(url):
            Path(temporary, name).write_bytes(source.read(url, 0, size))
        yield Path(temporary, name)


def resolve(weights: str | os.PathLike[str], revision: str | None, config_name: str | None) -> Path | Bucket:
    """`config_name` says where the model's configuration came from."""
    if is_bucket(url := os.fspath(weights)):
        if revision is not None:
            raise Error(f"revision= is for a model on the Hub, but {url} is in a bucket; leave it out")
        return Bucket(url)
    path = local(weights)
    if path.exists():
        if revision is not None:
            raise Error(f"revision= is for a model on the Hub, but {path} is here; leave it out")
        return path
    is_name = isinstance(weights, str) and _HUB_NAME.fullmatch(weights)
    if not is_name or path.suffix in (".safetensors", ".json"):
        raise Error(f"the weights {path} do not exist; give a folder, a safetensors file or a Hub name")
    try:
        return _download(str(weights), revision, is_configured=config_name == weights)
    except Error:
        raise
    except ImportError:
        raise Error(f"there is no folder {path}; to get it from the Hub, install huggingface_hub") from None
    except Exception as error:  # The Hub's client raises the errors of whichever HTTP library it uses.
        raise Error(f"there is no folder {path}, and the Hub gave no safetensors for it: {error}") from error


def _download(name: str, revision: str | None, is_configured: bool) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        first = Path(hf_hub_download(name, "model.safetensors", revision=revision))
        files = set()
    except EntryNotFoundError:
        first = Path(hf_hub_download(name, "model.safetensors.index.json", revision=revision))
        files = set(read_index(first).values())
    # The cache has a folder for each commit. A configuration does not remember which one it came from.
    commit, configured = first.parent.name, [p.parent.name for p in first.parents[1].glob("*/config.json")]
    if is_configured and revision is None and configured and commit not in configured:
        raise Error(
            f"the model's configuration is from the commit {configured[0]} of {name}, but its main branch is "
            f"at {commit}; give shard() the same revision= as the configuration"
        )
    for file in sorted(files):
        hf_hub_download(name, file, revision=commit)
    with contextlib.suppress(EntryNotFoundError):
        try:
            hf_hub_download(name, "generation_config.json", revision=commit)
        except EntryNotFoundError:
            hf_hub_download(name, "config.json", revision=commit)
    return first
