"""How GGUF files are named: `owner/repo:Q4_K_M`, the quantisation in a file's name, and the parts of a split file."""

import re
from collections.abc import Iterable
from pathlib import Path

from ragserve.errors import ModelError

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_QUANTIZATION = re.compile(r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d|B?FP?\d\d|[MN][XV]FP4)(?:(?!_imat)\w)*", re.IGNORECASE)
_HEAD = "mtp|eagle3|dflash|dspark"
# Projectors, macOS's own files, draft heads, and importance matrices, which unlike their models have no quantisation.
_NOT_A_MODEL = re.compile(rf"mmproj[^/]*$|(^|/)(\._|({_HEAD})[-/])|^(?!.*Q\d_).*imatrix[^/]*$", re.IGNORECASE)
_MAY_BE_A_HEAD = re.compile(rf"[-_.]({_HEAD})[-_.][^/]*$", re.IGNORECASE)  # Or a whole model that includes one.
_TAGGED = re.compile(r"((?:[a-z]:[\\/])?[^:]*):?(.*)", re.IGNORECASE | re.DOTALL)
_HUB_ADDRESS = re.compile(r"^(https?://)?(hf|huggingface)\.co/")


def is_gguf(file: str) -> bool:
    return file.lower().endswith(".gguf")


def split_tag(name: str) -> tuple[str, str]:
    """The repository or folder, and what follows its colon."""
    if Path(name).expanduser().exists():
        return name, ""
    place, tag = _TAGGED.findall(_HUB_ADDRESS.sub("", name))[0]
    return place, tag


def parts_of(file: str) -> list[str]:
    """The names of all the files that this one is a part of."""
    part = _PART.search(file)
    if part is None or not int(part[2]):
        return [file]
    return [_PART.sub(f"-{number:05}-of-{part[2]}", file) for number in range(1, int(part[2]) + 1)]


def choose_gguf(place: str, files: Iterable[str], tag: str) -> str:
    """The first part of the one model that `tag` names, by its quantisation or its file. No tag names them all."""
    every = [file for file in files if is_gguf(file)]
    models = sorted({parts_of(file)[0] for file in every if not _NOT_A_MODEL.search(file)})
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
