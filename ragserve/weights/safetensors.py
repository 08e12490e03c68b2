"""Where each tensor lies in a folder of safetensors files."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

import torch

from ragserve.errors import reading_model
from ragserve.units import MIB
from ragserve.weights.formats import PLAIN, Format
from ragserve.weights.stored import StoredTensor, WeightFile

SINGLE_FILE = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
BYTES = Format("U8", -1, 1, 1, dtype=torch.uint8)
"""Never weights as they stand, but the codes or exponents of packed ones."""
_FORMATS = {format.name: format for format in (*PLAIN, BYTES)}
_LARGEST_HEADER_BYTES = 100 * MIB


def weight_files(folder: Path) -> list[str]:
    """The names of the checkpoint's files: the shards that its index lists, or else the single file."""
    index = folder / SHARD_INDEX
    if not index.exists():
        return [SINGLE_FILE]
    with reading_model(f"{index} is not a safetensors index", "download the model again"):
        return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))


def read_headers(paths: Iterable[Path]) -> dict[str, StoredTensor]:
    """Every tensor in these files, by name, except those of a dtype that no weight has."""
    tensors = {}
    for path in paths:
        with reading_model(f"{path} is cut short, unreadable or not a safetensors file", "download it again"):
            tensors.update(_read_header(path))
    return tensors


def _read_header(path: Path) -> dict[str, StoredTensor]:
    with path.open("rb") as stream:
        stat = os.fstat(stream.fileno())
        header_bytes = int.from_bytes(stream.read(8), "little")
        if header_bytes > _LARGEST_HEADER_BYTES:
            raise ValueError("header too large")
        header = json.loads(stream.read(header_bytes))
    file = WeightFile.of(path, stat)
    tensors = {}
    for name, entry in header.items():
        if name != "__metadata__" and entry["dtype"] in _FORMATS:
            start, stop = (8 + header_bytes + offset for offset in entry["data_offsets"])
            tensors[name] = StoredTensor(_FORMATS[entry["dtype"]], tuple(entry["shape"]), file=file, offset=start)
            if stop > file.size_bytes or stop - start != tensors[name].size_bytes:
                raise ValueError(f"{name} does not fit its place")
    return tensors
