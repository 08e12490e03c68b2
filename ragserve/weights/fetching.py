"""Finds a generator's files: first its description, so that it can be refused, and only then its weights."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast, get_args

from ragserve.errors import ModelError
from ragserve.records import Progress, Quantization
from ragserve.weights import gguf_file, hub, ollama, safetensors
from ragserve.weights.gguf_names import choose_gguf, is_gguf, parts_of, split_tag
from ragserve.weights.stored import StoredTensor, WeightFile


@dataclass(frozen=True)
class SafetensorsCheckpoint:
    """`folder` has the configuration and the tokenizer, but perhaps no weights yet."""

    name: str
    folder: Path
    quantize: Quantization | None = None

    @property
    def local_file(self) -> Path | None:
        paths = [self.folder / file for file in safetensors.weight_files(self.folder)]
        return paths[0] if all(path.exists() for path in paths) else None

    def tensors(self, progress: Progress) -> dict[str, StoredTensor]:
        """Any other copy of the weights in the repository is left there."""
        folder, names = self.folder, safetensors.weight_files(self.folder)
        if self.local_file is None:
            files = {} if hub.is_folder(self.name) else hub.list_files(self.name)
            if missing := [file for file in names if file not in files and not (folder / file).exists()]:
                raise ModelError(
                    f"{self.name} has no {missing[0]}; ragserve reads safetensors and GGUF weights, and never pickles"
                )
            folder = hub.download(self.name, {file: files[file] for file in names}, progress)
        return safetensors.read_headers(folder / file for file in names)


@dataclass(frozen=True)
class GgufCheckpoint:
    """The header of a model that is on disk, or else still in `repository` as `remote_files`, by name and size."""

    name: str
    header: gguf_file.Header
    local_file: Path | None = None
    repository: str = ""
    remote_files: tuple[tuple[str, int], ...] = ()
    quantize: Quantization | None = None

    def tensors(self, progress: Progress) -> dict[str, StoredTensor]:
        if self.local_file is not None:
            return self.header.tensors
        folder = hub.download(self.repository, dict(self.remote_files), progress)
        return _local_gguf(self.name, folder / self.remote_files[0][0]).header.tensors


Checkpoint = SafetensorsCheckpoint | GgufCheckpoint


def open_checkpoint(name: str, progress: Progress) -> Checkpoint:
    """What is cached needs no network. Of a GGUF file that is not, only the header is fetched."""
    if name.startswith(ollama.PREFIX):
        blob, metadata = ollama.find(name)
        header = gguf_file.read_local(blob)
        return GgufCheckpoint(name, _joined([replace(header, metadata=header.metadata | metadata)], name), blob)
    path = Path(name).expanduser()
    if path.is_file():
        return _local_gguf(name, path)
    place, tag = split_tag(name)
    if tag in get_args(Quantization):
        return replace(open_checkpoint(place, progress), quantize=cast(Quantization, tag))
    if is_gguf(place):
        raise ModelError(f"there is no file {name}; check the path, or name a Hub repository as owner/repo:Q4_K_M")
    folder = hub.find_local(place)
    held = [str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()] if folder else []
    if folder is not None and hub.is_folder(place):
        if _means_gguf(held, tag):
            return _local_gguf(name, folder / choose_gguf(place, held, tag))
        _check_listing(name, held, need_weights=False)
        return SafetensorsCheckpoint(name, folder)
    is_described = {"config.json", "tokenizer.json"} <= set(held)  # Another library may have fetched only the model.
    if folder is not None and not tag and is_described and SafetensorsCheckpoint(name, folder).local_file:
        return SafetensorsCheckpoint(name, folder)
    cached = _cached_gguf(place, folder, held, tag)
    if cached is not None and tag:
        return _local_gguf(name, cached)
    try:
        files = hub.list_files(place)  # Without a tag, only the Hub can say whether the cached file is the only one.
    except ModelError:
        if cached is None:
            raise
        return _local_gguf(name, cached)
    if _means_gguf(files, tag):
        return _remote_gguf(name, place, files, choose_gguf(place, files, tag), folder)
    _check_listing(name, files, need_weights=True)
    description = {file: size for file, size in files.items() if hub.is_description(file) and "/" not in file}
    return SafetensorsCheckpoint(name, hub.download(name, description, progress))


def _means_gguf(files: Collection[str], tag: str) -> bool:
    return bool(tag) or (not _has_safetensors(files) and any(map(is_gguf, files)))


def _has_safetensors(files: Collection[str]) -> bool:
    return safetensors.SINGLE_FILE in files or safetensors.SHARD_INDEX in files


def _cached_gguf(place: str, folder: Path | None, held: list[str], tag: str) -> Path | None:
    try:
        first = choose_gguf(place, held, tag)
    except ModelError:
        return None
    return folder / first if folder and set(parts_of(first)) <= set(held) else None


def _local_gguf(name: str, path: Path) -> GgufCheckpoint:
    paths = [path.with_name(part) for part in parts_of(path.name)]
    if missing := [part for part in paths if not part.exists()]:
        raise ModelError(
            f"{name} comes in {len(paths)} parts, and {missing[0].name} is missing; put it beside the rest"
        )
    return GgufCheckpoint(name, _joined([gguf_file.read_local(part) for part in paths], name), paths[0])


def _remote_gguf(name: str, repository: str, files: dict[str, int], first: str, cache: Path | None) -> GgufCheckpoint:
    parts = parts_of(first)
    if missing := [part for part in parts if part not in files]:
        raise ModelError(f"{repository} lacks the part {missing[0]}; choose another quantisation or repository")
    if cache is not None and all((cache / part).exists() for part in parts):
        return _local_gguf(name, cache / first)
    headers = []
    for part in parts:
        with hub.streamed(repository, part) as chunks:
            headers.append(gguf_file.read_header(WeightFile(Path(repository, part), files[part], 0), chunks))
    remote_files = tuple((part, files[part]) for part in parts)
    return GgufCheckpoint(name, _joined(headers, name), None, repository, remote_files)


def _joined(parts: list[gguf_file.Header], name: str) -> gguf_file.Header:
    header = gguf_file.join_parts(parts, name)
    return replace(header, metadata=ollama.as_llama_cpp(header.metadata))


def _check_listing(name: str, files: Collection[str], need_weights: bool) -> None:
    if "config.json" not in files:
        raise ModelError(f"{name} has no config.json; give a GGUF file, or a model in the transformers layout")
    if need_weights and not _has_safetensors(files):
        raise ModelError(f"{name} has no safetensors or GGUF weights, and pickles are never loaded; choose another")
