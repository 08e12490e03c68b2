"""Turns a model's name into a local folder, fetching only the files asked for and preferring the cache."""

import json
import os
import shutil
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

from ragserve.errors import ModelError, reading_model
from ragserve.paths import at_home
from ragserve.records import Progress, no_progress
from ragserve.units import format_size

_TIMEOUT_S = 20
_HELPER_WEIGHTS, _MODULES = "model*.safetensors", "modules.json"
_DESCRIPTION_SUFFIXES = {".json", ".txt", ".model", ".jinja", ".tiktoken"}
_OTHER_RUNTIMES = {"onnx", "openvino", "original", "coreml"}


def is_description(file: str) -> bool:
    """Whether a repository's file is configuration or vocabulary: small, and neither code nor a pickle."""
    path = PurePosixPath(file)
    return path.suffix in _DESCRIPTION_SUFFIXES and path.parts[0] not in _OTHER_RUNTIMES


def fetch_helper(name: str, progress: Progress = no_progress, modular: bool = False) -> Path:
    """The folder of a scorer, or of an embedder, which is `modular`, with its safetensors weights."""
    folder = find_local(name)
    has_weights = folder is not None and any(folder.rglob(_HELPER_WEIGHTS))
    if folder is not None and has_weights and (is_folder(name) or not modular or _has_modules(name, folder)):
        return folder
    files = list_files(name)
    weights = {file for file in files if PurePosixPath(file).match(_HELPER_WEIGHTS)}
    if not weights:
        raise ModelError(f"{name} has no safetensors weights, and pickles are never loaded; choose another model")
    folder = download(name, {f: size for f, size in files.items() if f in weights or is_description(f)}, progress)
    if modular and _MODULES not in files:
        with suppress(ModelError):  # The cache remembers what a repository lacks only once it has been asked for.
            download(name, {_MODULES: 0})
    return folder


def _has_modules(name: str, folder: Path) -> bool:
    """Whether a cached embedder is whole. One that another program fetched in part would pool wrongly."""
    try:
        modules = [(folder / m["path"], m["type"]) for m in json.loads((folder / _MODULES).read_bytes())]
    except (OSError, ValueError, LookupError, TypeError):
        from huggingface_hub import try_to_load_from_cache

        known_absent = try_to_load_from_cache(name, _MODULES)
        return known_absent is not None and not isinstance(known_absent, str)
    return all(
        any(path.rglob("config.json" if kind.endswith("Pooling") else _HELPER_WEIGHTS))
        for path, kind in modules
        if not kind.endswith(("Normalize", "Dropout"))
    )


def is_folder(name: str) -> bool:
    return at_home(name).is_dir()


def find_local(name: str) -> Path | None:
    """The folder that `name` is, or its snapshot in the Hub cache (which may be incomplete). No network is used."""
    path = at_home(name)
    if path.is_dir():
        return path
    if path.exists() or name.startswith((".", "/", "~")):
        raise ModelError(f"{name} is not a folder; give a model's folder, or a Hub name such as owner/model")
    from huggingface_hub import constants

    repository = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    with suppress(OSError, ValueError):
        snapshot = repository / "snapshots" / (repository / "refs/main").read_text().strip()
        return snapshot if snapshot.is_dir() else None
    return None


def list_files(name: str) -> dict[str, int]:
    """The size of each file in a Hub repository. A folder has none there."""
    if is_folder(name):
        return {}
    from huggingface_hub import HfApi

    with explained(name):
        info = HfApi().model_info(name, files_metadata=True, timeout=_TIMEOUT_S)
    return {file.rfilename: file.size or 0 for file in info.siblings or ()}


def download(name: str, files: Mapping[str, int], progress: Progress = no_progress) -> Path:
    """Fetches `files` (names and sizes) into the Hub cache, and returns the snapshot's folder."""
    from huggingface_hub import constants, hf_hub_download

    cache = Path(constants.HF_HUB_CACHE)
    cache.mkdir(parents=True, exist_ok=True)
    snapshot = find_local(name)
    lacking = {file: size for file, size in files.items() if snapshot is None or not (snapshot / file).exists()}
    total, done, task = sum(lacking.values()), 0, f"Downloading {name}"
    free = shutil.disk_usage(cache).free
    if total > free:
        raise ModelError(
            f"{name} needs {format_size(total)} in {cache}, which has {format_size(free)} free; "
            "free some space, or point HF_HOME at a larger disk"
        )
    # A snapshot is judged by its weights and its list of modules, so those come last.
    for file in sorted(files, key=lambda file: (file == _MODULES, not is_description(file))):
        bar = _reporting_bar(progress, task, done, lacking.get(file, 0), total)
        with explained(name):
            path = Path(hf_hub_download(name, file, tqdm_class=bar))
        snapshot, done = path.parents[file.count("/")], done + lacking.get(file, 0)
    if snapshot is None:
        raise ModelError(f"{name} holds no model files; check the name")
    progress(task, total, total)
    return snapshot


@contextmanager
def streamed(name: str, file: str) -> Iterator[Iterator[bytes]]:
    """A file's bytes from the start, for a caller who wants only some. Nothing is stored."""
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

    url, headers = hf_hub_url(name, file), build_hf_headers()
    with (
        explained(name),
        get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_S) as response,
    ):
        hf_raise_for_status(response)
        yield response.iter_bytes()


def _reporting_bar(progress: Progress, task: str, earlier: int, size: int, total: int) -> Any:
    """A silent tqdm class for one file. Xet counts the file twice, as received and as written, so the furthest wins."""
    from tqdm import tqdm  # type: ignore[import-untyped]

    lock, furthest = threading.Lock(), 0

    class Bar(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(disable=True)
            self.update(kwargs.get("initial", 0))

        def update(self, n: float | None = 1) -> None:
            nonlocal furthest
            with lock:
                self.n: int = self.n + int(n or 0)
                furthest = max(furthest, self.n)
                progress(task, earlier + min(furthest, size), total)

    return Bar


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Turns the Hub client's errors into ones that name the cure."""
    from huggingface_hub import errors

    licence = f"accept its licence at https://huggingface.co/{name}, and set HF_TOKEN to a token that may read it"
    with reading_model(f"could not fetch {name}", "check the name and the network, or give a local folder"):
        try:
            yield
        except errors.GatedRepoError as error:
            raise ModelError(f"{name} is gated: {licence}") from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            cure = "check the spelling, and set HF_TOKEN if it is private"
            raise ModelError(f"{name} is neither a folder nor a model on the Hub; {cure}") from error
        except Exception as error:  # The client lets its HTTP library's own errors through.
            responses = (getattr(cause, "response", None) for cause in (error, error.__cause__))
            if any(response is not None and response.status_code in (401, 403) for response in responses):
                raise ModelError(f"the Hub refused access to {name}; if it is gated, {licence}") from error
            raise


def cache_folder() -> Path:
    """Where ragserve keeps what it can make again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ragserve"
