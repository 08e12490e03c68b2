"""Reads where each tensor lies from the header of a safetensors or a GGUF file, and the latter's metadata.

The `gguf` package's reader takes seconds over a large vocabulary, needs the whole file, and trusts its sizes.
"""

import json
import os
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ragserve.errors import ModelError, reading_model
from ragserve.units import MIB, format_size, round_up
from ragserve.weights.formats import PLAIN, Format, gguf_format
from ragserve.weights.stored import StoredTensor, WeightFile

SINGLE_FILE = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
BYTES = Format("U8", -1, 1, 1, dtype=torch.uint8)
"""Never weights as they stand, but the codes or exponents of packed ones."""
_FORMATS = {format.name: format for format in (*PLAIN, BYTES)}
_LARGEST_JSON_BYTES = 100 * MIB

_NUMBER_LETTERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LARGEST_HEADER_BYTES = 64 * MIB  # The largest vocabularies take 16.
_MOST_ITEMS = 2**21
_AGAIN = "download it again"


def weight_files(folder: Path) -> list[str]:
    """The names of the checkpoint's files: the shards that its index lists, or else the single file."""
    index = folder / SHARD_INDEX
    if not index.exists():
        return [SINGLE_FILE]
    with reading_model(f"{index} is not a safetensors index", "download the model again"):
        return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))


def read_safetensors(paths: Iterable[Path]) -> dict[str, StoredTensor]:
    """Every tensor in these files, by name, except those of a dtype that no weight has."""
    tensors = {}
    for path in paths:
        with reading_model(f"{path} is cut short, unreadable or not a safetensors file", "download it again"):
            tensors.update(_safetensors_in(path))
    return tensors


def _safetensors_in(path: Path) -> dict[str, StoredTensor]:
    with path.open("rb") as stream:
        stat = os.fstat(stream.fileno())
        header_bytes = int.from_bytes(stream.read(8), "little")
        if header_bytes > _LARGEST_JSON_BYTES:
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


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]


def read_gguf(path: Path) -> Header:
    try:
        with path.open("rb") as stream:
            file = WeightFile.of(path, os.fstat(stream.fileno()))
            return read_gguf_header(file, iter(partial(stream.read, MIB), b""))
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}; check the path and its permissions") from error


def read_gguf_header(file: WeightFile, chunks: Iterable[bytes]) -> Header:
    """Takes no more `chunks` than the header fills. Every size is held to the file's before anything is allocated."""
    cursor = _Cursor(file, iter(chunks))
    _check_beginning(file, cursor)
    try:
        tensor_count, metadata_count = cursor.count(24), cursor.count(12)
        metadata = {cursor.string(): cursor.value(cursor.number("I")) for _ in range(metadata_count)}
        tensors = {cursor.string(): _tensor(file, cursor) for _ in range(tensor_count)}
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
            raise ValueError("its alignment is not a power of two")
    except ValueError as error:
        raise ModelError(f"{file.path} is cut short or corrupt ({error}); {_AGAIN}") from error
    start = round_up(cursor.position, alignment)
    tensors = {name: replace(tensor, offset=start + tensor.offset) for name, tensor in tensors.items()}
    end = max((tensor.offset + tensor.size_bytes for tensor in tensors.values()), default=0)
    if end > file.size_bytes:
        raise ModelError(
            f"{file.path} is cut short or corrupt: its tensors need {format_size(end - file.size_bytes)} more than "
            f"its {format_size(file.size_bytes)}; {_AGAIN}"
        )
    return Header(metadata, tensors)


def _check_beginning(file: WeightFile, cursor: "_Cursor") -> None:
    beginning = cursor.take(min(8, file.size_bytes))
    if beginning.startswith(b"version "):
        raise ModelError(f"{file.path} is a Git LFS pointer, not the model; run git lfs pull, or download the file")
    if len(beginning) < 8 or beginning[:4] != b"GGUF":
        raise ModelError(f"{file.path} is not a GGUF file; give a .gguf file or a model's folder, or {_AGAIN}")
    version = int.from_bytes(beginning[4:], "little")
    if version and not version & 0xFFFF:
        raise ModelError(f"{file.path} is a big-endian GGUF file; download the ordinary, little-endian one")
    if version not in (2, 3):
        raise ModelError(f"{file.path} has GGUF version {version}, not 2 or 3; convert or download the model again")


def _tensor(file: WeightFile, cursor: "_Cursor") -> StoredTensor:
    """Its offset counts from the end of the header."""
    if not 1 <= (dimensions := cursor.number("I")) <= 4:
        raise ValueError(f"a tensor has {dimensions} dimensions")
    shape = tuple(reversed([cursor.number("Q") for _ in range(dimensions)]))
    if (format := gguf_format(kind := cursor.number("I"))) is None:
        raise ModelError(
            f"{file.path} holds weights of GGUF type {kind}, which cannot be read; "
            "choose another quantisation, such as Q4_K_M"
        )
    if 0 in shape or shape[-1] % format.block_weights:
        raise ValueError("a tensor is not made of whole blocks")
    return StoredTensor(format, shape, file=file, offset=cursor.number("Q"))


class _Cursor:
    """Raises `ValueError` for whatever cannot be."""

    def __init__(self, file: WeightFile, chunks: Iterator[bytes]) -> None:
        self.position = 0
        self._chunks, self._data = chunks, bytearray()
        self._limit = min(file.size_bytes, _LARGEST_HEADER_BYTES)

    def take(self, size: int) -> bytearray:
        start, end = self.position, self.position + size
        while end > len(self._data):
            if end > self._limit or not (chunk := next(self._chunks, b"")):
                raise ValueError("its header runs past its end")
            self._data += chunk
        self.position = end
        return self._data[start:end]

    def number(self, letter: str) -> Any:
        return struct.unpack(f"<{letter}", self.take(struct.calcsize(f"<{letter}")))[0]

    def count(self, least_item_bytes: int) -> int:
        count: int = self.number("Q")
        if count > min(_MOST_ITEMS, (self._limit - self.position) // least_item_bytes):
            raise ValueError(f"its header lists {count} items")
        return count

    def string(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def value(self, kind: int) -> Any:
        return self._values(self.number("I"), self.count(1)) if kind == _ARRAY else self._values(kind, 1)[0]

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self.string() for _ in range(count)]
        if not (letter := _NUMBER_LETTERS.get(kind)):
            raise ValueError(f"its header has a value of type {kind}")
        return list(struct.unpack(f"<{count}{letter}", self.take(count * struct.calcsize(f"<{letter}"))))
