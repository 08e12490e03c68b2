"""Carries out passes on a device: one upload, the model, one download, one wait. The generation thread owns it."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ragserve.device.base import Device, is_out_of_memory
from ragserve.generation.engine import DeviceFullError
from ragserve.generation.running.dispatch import Dispatcher
from ragserve.generation.running.graphs import Graphs
from ragserve.generation.running.kv_cache import KvCache
from ragserve.generation.running.packing import Packed, pack
from ragserve.generation.running.sampling import sample
from ragserve.generation.scheduling.pages import Move
from ragserve.generation.scheduling.sequence import Chunk
from ragserve.models.architecture import Architecture
from ragserve.models.config import HEAD, LAYER_TABLE, TABLE
from ragserve.models.decoder import Decoder, Inputs
from ragserve.placement.layout import MOST_GRAPH_ROWS, MOST_GRAPH_TOKENS, Placement, Split, StateKind
from ragserve.prefetch.blocks import Block
from ragserve.prefetch.experts import ExpertCache
from ragserve.prefetch.streamer import WeightStreamer
from ragserve.records import Progress
from ragserve.units import round_up
from ragserve.weights.hub import cache_folder
from ragserve.weights.matrix import Matrix
from ragserve.weights.reader import read_rows
from ragserve.weights.stored import StoredTensor

_ALIGNMENT = 256


class DeviceRunner:
    """`draft` runs the draft model, if there is one, and is closed with this runner. It shares its `graphs`."""

    def __init__(self, device: Device, model: Architecture[StoredTensor], graphs: Graphs | None = None) -> None:
        config, precision = model.config, model.precision(device)
        blocks = {key: Block(matrices) for key, matrices in model.blocks.items()}
        if HEAD in model.tensors:
            table = [Block({"table": piece}) for piece in model.sliced(model.tensors[TABLE])]
        else:
            table = list(blocks.values())[len(config.layers) :]
        self.draft: DeviceRunner | None = None
        self.graphs = graphs or Graphs(device)
        self._device, self._dtype = device, precision.activations
        self._head_keys = list(blocks)[len(config.layers) :]
        self._tables = [model.tensors[name] for name in (TABLE, LAYER_TABLE) if name in model.tensors]
        self._long_rope_offset = model.max_context
        self._streamer = WeightStreamer(device, blocks, table)
        self._experts = ExpertCache(device, {layer: list(map(Block, own)) for layer, own in model.experts.items()})
        self._weights = Dispatcher(device, self.graphs, self._streamer, self._experts, config.activation)
        self._staging = device.allocate_host(0)
        self._decoder = Decoder.load(model, device)
        with device.computing():
            self._caches = {kind: KvCache(device, own, cache_folder()) for kind, own in model.state(precision).items()}

    @property
    def counters(self) -> dict[str, Any]:
        experts, stall_s = self._experts, self._streamer.stall_s + self._experts.stall_s
        return {
            "prefetch_stall_s": stall_s,
            "expert_hits": experts.hits,
            "expert_misses": experts.misses,
            "graph_replays": self.graphs.replays,
            "host_bytes": self._weights.host.multiplied_bytes,
            "gpu_energy_j": self._device.energy_j(),
        }

    def apply(self, placement: Placement, progress: Progress) -> None:
        """Frees before it allocates, so that no moment between two plans needs more than either."""
        with self._computing():
            self._weights.let_go()
            self._streamer.shed(placement)
            self._experts.shed(placement)
            for kind in sorted(StateKind, key=lambda kind: placement.capacity(kind)[0] > self._caches[kind].pages):
                self._caches[kind].resize(*placement.capacity(kind)[:2])
            self._streamer.load(placement, progress)
            self._experts.load(placement, progress)

    def move(self, moves: list[tuple[StateKind, Move]]) -> None:
        with self._computing():
            for kind, cache in self._caches.items():
                cache.move([move for own, move in moves if own is kind])

    def divide(self, split: Split) -> None:
        self._weights.divide(split)

    def run(self, chunks: list[Chunk]) -> list[list[int]]:
        with self._computing():
            logits, arrays = self.forward(chunks)
            tokens = sample(logits, chunks, arrays)
            # The staging buffer is free again: the same stream has uploaded it by then.
            result = self._staging[: tokens.nbytes]
            self._device.compute.download(result, tokens.view(torch.uint8))
            self._device.compute.record().synchronize()  # The pass's one wait, and rule 3 for the next pass's upload.
        sampled = iter(result.view(np.int64).tolist())
        return [list(islice(sampled, chunk.sampled_tokens)) for chunk in chunks]

    def likeliest(self, chunks: list[Chunk]) -> list[tuple[int, float]]:
        """A draft model's pass: the likeliest token at each row, and its probability."""
        with self._computing():
            probabilities, tokens = self.forward(chunks)[0].float().softmax(-1).max(-1)
            self._device.compute.record().synchronize()  # Rule 3 for the next pass's upload.
            return list(zip(tokens.tolist(), probabilities.tolist(), strict=True))

    def forward(self, chunks: list[Chunk]) -> tuple[Tensor, dict[str, Tensor]]:
        """Queues a pass. Returns the logits of the chunks' rows, and the pass's arrays on the device."""
        packed = pack(chunks, self._long_rope_offset)
        data, places = self._upload(packed)
        tokens, arrays = len(packed.tokens), dict(zip(packed.arrays, places[len(self._tables) :], strict=True))
        state = {name: tensor for cache in self._caches.values() for name, tensor in cache.tensors.items()}

        def layers(data: Tensor, sampled: Tensor | None = None) -> Tensor:
            rows = (Matrix(t.format, data[at], tokens, t.shape[1]) for t, at in zip(self._tables, places, strict=False))
            embeddings, *beside = (self._device.kernels.dequantize(matrix, self._dtype) for matrix in rows)
            batches = packed.batches(packed.views(data, arrays))
            return self._decoder.layers(Inputs(embeddings, next(iter(beside), None), *batches, sampled), state, weights)

        weights, on_device = self._weights, packed.views(data, arrays)
        if tokens <= MOST_GRAPH_TOKENS and self._device.kernels.replayable:
            x = self.graphs.run((id(self), packed.kind), data[: arrays["sampled"].start], layers)
            x = x.index_select(0, on_device["sampled"])
        else:
            x = layers(data, on_device["sampled"])
        # The head has graphs of its own, and few, since each keeps its logits.
        if len(x) <= MOST_GRAPH_ROWS and all(map(self._streamer.is_resident, self._head_keys)):
            return self.graphs.run((id(self), len(x)), x, lambda x: self._decoder.logits(x, weights)), on_device
        return self._decoder.logits(x, weights), on_device

    def interrupt(self) -> None:
        """Makes the pass under way, and any later one, raise `CancelledError`. Any thread may call it."""
        self._streamer.interrupted = True

    def close(self) -> None:
        if self.draft:
            self.draft.close()
        with self._device.computing():
            self._weights.let_go()
            self._weights.host.close()
            for cache in self._caches.values():
                cache.close()
            self._experts.close()
            self._streamer.shed(None)

    def _upload(self, packed: Packed) -> tuple[Tensor, list[slice]]:
        """Bytes on the device, and where they hold the tokens' rows of each table of embeddings and then each array."""
        tokens, places, size_bytes = len(packed.tokens), [], 0
        sizes = [tokens * table.size_bytes // table.shape[0] for table in self._tables]
        for size in sizes + [array.nbytes for array in packed.arrays.values()]:
            start = round_up(size_bytes, _ALIGNMENT)
            places.append(slice(start, size_bytes := start + size))
        if size_bytes > len(self._staging):
            self._staging = self._device.allocate_host(2 * size_bytes)
        self._streamer.look_up(packed.tokens, self._staging[places[0]].reshape(tokens, -1))
        for table, place in zip(self._tables[1:], places[1:], strict=False):  # Large, and so left on disk.
            read_rows(table, dict(enumerate(packed.tokens)), self._staging[place].reshape(tokens, -1))
        for array, place in zip(packed.arrays.values(), places[len(sizes) :], strict=True):
            self._staging[place] = array.ravel().view(np.uint8)

        data = torch.empty(size_bytes, dtype=torch.uint8, device=self._device.torch_device)
        self._device.compute.upload(data, self._staging[:size_bytes])
        return data, places

    @contextmanager
    def _computing(self) -> Iterator[None]:
        try:
            with self._device.computing():
                yield
        except RuntimeError as error:
            memory = self._device.memory()
            if memory is None or not is_out_of_memory(error):
                raise
            raise DeviceFullError(memory.free_bytes) from error
