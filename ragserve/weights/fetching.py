"""Finds a generator's files: first its description, so that it can be refused, and only then its weights."""

import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast, get_args

from ragserve.errors import ModelError
from ragserve.paths import at_home
from ragserve.records import Progress, Quantization
from ragserve.weights import hub, ollama
from ragserve.weights.headers import (
    SHARD_INDEX,
    SINGLE_FILE,
    Header,
    read_gguf,
    read_gguf_header,
    read_safetensors,
    weight_files,
)
from ragserve.weights.stored import StoredTensor, WeightFile

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_QUANTIZATION = re.compile(r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d|B?FP?\d\d|[MN][XV]FP4)(?:(?!_imat)\w)*", re.IGNORECASE)
_HEAD = "mtp|eagle3|dflash|dspark"
# Projectors, macOS's own files, draft heads, and importance matrices, which unlike their models have no quantisation.
_NOT_A_MODEL = re.compile(rf"mmproj[^/]*$|(^|/)(\._|({_HEAD})[-/])|^(?!.*Q\d_).*imatrix[^/]*$", re.IGNORECASE)
_MAY_BE_A_HEAD = re.compile(rf"[-_.]({_HEAD})[-_.][^/]*$", re.IGNORECASE)  # Or a whole model that includes one.
_TAGGED = re.compile(r"((?:[a-z]:[\\/])?[^:]*):?(.*)", re.IGNORECASE | re.DOTALL)
_HUB_ADDRESS = re.compile(r"^(https?://)?(hf|huggingface)\.co/")


@dataclass(frozen=True)
class Checkpoint:
    """A model as described by a GGUF `header`, or else by the configuration and the tokenizer in `folder`.

    Its weights are in `files`. Those that the folder lacks are still in the Hub's `repository`.
    """

    name: str
    folder: Path
    files: Sequence[str]
    repository: str = ""
    header: Header | None = None
    quantize: Quantization | None = None

    @property
    def local_file(self) -> Path | None:
        paths = [self.folder / file for file in self.files]
        return paths[0] if all(path.exists() for path in paths) else None

    def tensors(self, progress: Progress) -> dict[str, StoredTensor]:
        """Any other copy of the weights in the repository is left there."""
        folder = self.folder
        if self.local_file is None:
            listed = hub.list_files(self.repository)
            if missing := [file for file in self.files if file not in listed and not (folder / file).exists()]:
                raise ModelError(
                    f"{self.name} has no {missing[0]}; ragserve reads safetensors and GGUF weights, and never pickles"
                )
            folder = hub.download(self.repository, {file: listed.get(file, 0) for file in self.files}, progress)
        elif self.header:
            return self.header.tensors
        paths = [folder / file for file in self.files]
        return _joined(list(map(read_gguf, paths)), self.name).tensors if self.header else read_safetensors(paths)


def open_checkpoint(name: str, progress: Progress) -> Checkpoint:
    """What is cached needs no network. Of a GGUF file that is not, only the header is fetched."""
    if name.startswith(ollama.PREFIX):
        return _local_gguf(name, *ollama.find(name))
    if at_home(name).is_file():
        return _local_gguf(name, at_home(name))
    place, tag = split_tag(name)
    if tag in get_args(Quantization):
        return replace(open_checkpoint(place, progress), quantize=cast(Quantization, tag))
    if _is_gguf(place):
        raise ModelError(f"there is no file {name}; check the path, or name a Hub repository as owner/repo:Q4_K_M")
    folder = hub.find_local(place)
    held = {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()} if folder else set()
    listed = _ask_hub(place, tag, folder, held)
    files = listed or held
    if tag or (not _has_safetensors(files) and any(map(_is_gguf, files))):
        parts = _parts_of(choose_gguf(place, files, tag))
        if folder and (not listed or held >= set(parts)):
            return _local_gguf(name, folder / parts[0])
        return _remote_gguf(name, place, listed, parts)
    if "config.json" not in files:
        raise ModelError(f"{name} has no config.json; give a GGUF file, or a model in the transformers layout")
    if listed and not _has_safetensors(listed):
        raise ModelError(f"{name} has no safetensors or GGUF weights, and pickles are never loaded; choose another")
    if listed or not folder:
        description = {file: size for file, size in listed.items() if hub.is_description(file) and "/" not in file}
        folder = hub.download(place, description, progress)
    return Checkpoint(name, folder, weight_files(folder), place)


def _ask_hub(place: str, tag: str, cache: Path | None, held: set[str]) -> dict[str, int]:
    """The repository's files, or none if those that are `held` in the cache will do."""
    is_described = {"config.json", "tokenizer.json"} <= held  # Another library may have fetched only the model.
    if cache and not tag and is_described and held >= set(weight_files(cache)):
        return {}
    has_gguf, file = False, ""
    with suppress(ModelError):
        has_gguf = held >= set(_parts_of(file := choose_gguf(place, held, tag)))
    try:  # Unless the tag names the cached file exactly, only the Hub can say whether another is meant.
        return {} if has_gguf and tag.lower() in (_label(file).lower(), file.lower()) else hub.list_files(place)
    except ModelError:
        if has_gguf:
            return {}
        raise


def _has_safetensors(files: Collection[str]) -> bool:
    return SINGLE_FILE in files or SHARD_INDEX in files


def _local_gguf(name: str, path: Path, metadata: dict[str, Any] | None = None) -> Checkpoint:
    parts = _parts_of(path.name)
    if len(parts) > 1 and (missing := [part for part in parts if not path.with_name(part).exists()]):
        raise ModelError(f"{name} comes in {len(parts)} parts, and {missing[0]} is missing; put it beside the rest")
    headers = [read_gguf(path.with_name(part)) for part in parts]
    return Checkpoint(name, path.parent, parts, header=_joined(headers, name, metadata))


def _remote_gguf(name: str, repository: str, files: dict[str, int], parts: list[str]) -> Checkpoint:
    if missing := [part for part in parts if part not in files]:
        raise ModelError(f"{repository} lacks the part {missing[0]}; choose another quantisation or repository")
    headers = []
    for part in parts:
        with hub.streamed(repository, part) as chunks:
            headers.append(read_gguf_header(WeightFile(Path(repository, part), files[part], 0), chunks))
    return Checkpoint(name, Path(repository), parts, repository, _joined(headers, name))


def _joined(parts: Sequence[Header], name: str, added: dict[str, Any] | None = None) -> Header:
    """The header of a whole model. The first part holds the metadata."""
    metadata = parts[0].metadata | (added or {})
    tensors = {key: tensor for part in parts for key, tensor in part.tensors.items()}
    if (count := metadata.get("split.count") or 1) != len(parts):
        raise ModelError(
            f"{name} is one of {count} parts; keep them all in one folder, under names that end like "
            "-00001-of-00002.gguf, and give the first"
        )
    if metadata.get("split.tensors.count", len(tensors)) != len(tensors):
        raise ModelError(f"the parts of {name} do not belong together; download them all again")
    return Header(ollama.as_llama_cpp(metadata), tensors)


def _is_gguf(file: str) -> bool:
    return file.lower().endswith(".gguf")


def split_tag(name: str) -> tuple[str, str]:
    """The repository or folder, and what follows its colon."""
    if at_home(name).exists():
        return name, ""
    place, tag = _TAGGED.findall(_HUB_ADDRESS.sub("", name))[0]
    return place, tag


def _parts_of(file: str) -> list[str]:
    """The names of all the files that this one is a part of."""
    part = _PART.search(file)
    if part is None or not int(part[2]):
        return [file]
    return [_PART.sub(f"-{number:05}-of-{part[2]}", file) for number in range(1, int(part[2]) + 1)]


def choose_gguf(place: str, files: Iterable[str], tag: str) -> str:
    """The first part of the one model that `tag` names, by its quantisation or its file. No tag names them all."""
    every = [file for file in files if _is_gguf(file)]
    models = sorted({_parts_of(file)[0] for file in every if not _NOT_A_MODEL.search(file)})
    if not models:
        held = "only a vision projector or other aids, and no GGUF model" if every else "no GGUF file"
        raise ModelError(f"{place} holds {held}; give the repository or the file of the language model")
    labels = {file: _label(file) for file in models}
    wanted = tag.lower()
    matches = [file for file in models if wanted in ("", labels[file].lower(), file.lower())]
    matches = matches or [file for file in models if labels[file].lower() == f"ud-{wanted}"]
    matches = [file for file in matches if not (tag and _MAY_BE_A_HEAD.search(file))] or matches
    if len(matches) == 1:
        return matches[0]
    options = matches or models
    distinct = len({labels[file].lower() for file in options}) == len(options)
    names = [labels[file] if distinct else file for file in options]
    example = next((name for name in names if "q4_k_m" in name.lower()), names[0])
    problem = "holds several models" if matches else f"has no {tag}"
    raise ModelError(f"{place} {problem}; choose one of {', '.join(names)}, as in {place}:{example}")


def _label(file: str) -> str:
    found = _QUANTIZATION.findall(_PART.sub("", file))
    return found[-1] if found else file
