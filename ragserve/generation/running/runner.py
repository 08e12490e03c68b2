"""Carries out passes on a device: one upload, the model, one download, one wait. The generation thread owns it.

It gives the decoder each block and expert, with whatever is to compute it in this pass. Only weights that stay where
they are on the device can be part of a graph. All others are used outside it, but for experts: the graph finds those
by a table, which is brought up to date just before.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ragserve.device.base import Device, is_out_of_memory
from ragserve.generation.engine import DeviceFullError
from ragserve.generation.running.graphs import Graphs
from ragserve.generation.running.host import HostExecutor
from ragserve.generation.running.kv_cache import KvCache
from ragserve.generation.running.packing import Packed
from ragserve.generation.scheduling.pages import Move
from ragserve.generation.scheduling.sequence import Chunk
from ragserve.kernels.table import ExpertBiases, Routes
from ragserve.models.architecture import Architecture
from ragserve.models.config import HEAD, TABLE
from ragserve.models.decoder import BlockWork, Decoder, Inputs
from ragserve.placement.layout import MOST_GRAPH_ROWS, MOST_GRAPH_TOKENS, Placement, Split, StateKind
from ragserve.prefetch.blocks import Block
from ragserve.prefetch.experts import ExpertCache
from ragserve.prefetch.streamer import WeightStreamer
from ragserve.records import Progress
from ragserve.weights.formats import Matrix
from ragserve.weights.hub import cache_folder
from ragserve.weights.stored import StoredTensor, read_rows

_ALL_ON_DEVICE = Split()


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
        self._device, self._kernels, self._dtype = device, device.kernels, precision.activations
        self._tables, self._activation, self._long_rope_offset = model.tables, config.activation, model.max_context
        self._streamer = WeightStreamer(device, blocks, table)
        self._experts = ExpertCache(device, {layer: list(map(Block, own)) for layer, own in model.experts.items()})
        self._host, self._split = HostExecutor(device), _ALL_ON_DEVICE
        self._hosted: Callable[[Tensor], object] | None = None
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
            "host_bytes": self._host.multiplied_bytes,
            "gpu_energy_j": self._device.energy_j(),
        }

    def apply(self, placement: Placement, progress: Progress) -> None:
        """Frees before it allocates, so that no moment between two plans needs more than either."""
        with self._computing():
            self._let_go()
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

    def run(self, chunks: list[Chunk], split: Split = _ALL_ON_DEVICE) -> list[list[int]]:
        self._split = split
        self._streamer.leave_in_ram(split.blocks)
        with self._computing():
            logits, sample = self.forward(chunks)
            tokens = sample(logits)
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

    def forward(self, chunks: list[Chunk]) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """Queues a pass. Returns the logits of the chunks' rows, and what samples them."""
        packed = Packed(chunks, self._tables, self._long_rope_offset)
        data, tokens = self._upload(packed), len(packed.tokens)
        state = {name: tensor for cache in self._caches.values() for name, tensor in cache.tensors.items()}

        def layers(data: Tensor, sampled: Tensor | None = None) -> Tensor:
            rows = (Matrix(table.format, data[place], tokens, table.shape[1]) for table, place in packed.rows)
            embeddings, *beside = (self._kernels.dequantize(matrix, self._dtype) for matrix in rows)
            inputs = Inputs(embeddings, next(iter(beside), None), *packed.batches(data), sampled)
            return self._decoder.layers(inputs, state, self)

        on_device = packed.views(data)
        sample = partial(packed.sampler.sample, arrays=on_device)
        if tokens <= MOST_GRAPH_TOKENS and self._kernels.replayable:
            x = self.graphs.run((id(self), packed.kind), data[: packed.places["sampled"].start], layers)
            x = x.index_select(0, on_device["sampled"])
        else:
            x = layers(data, on_device["sampled"])
        # The head has graphs of its own, and few, since each keeps its logits.
        if len(x) <= MOST_GRAPH_ROWS and all(map(self._streamer.is_resident, self._decoder.head_keys)):
            return self.graphs.run((id(self), len(x)), x, lambda x: self._decoder.logits(x, self)), sample
        return self._decoder.logits(x, self), sample

    def use(self, key: str, work: BlockWork) -> None:
        def acquired() -> None:
            with self._streamer.acquire(key) as matrices:
                work(self._host.kernels if self._streamer.is_left_in_ram(key) else self._kernels, matrices)

        if self._streamer.is_resident(key):
            acquired()
        else:
            self.graphs.outside(acquired)

    def feed_experts(self, layer: int, x: Tensor, biases: ExpertBiases, routes: Routes) -> Tensor:
        # Each pair has its own row, so the order in which experts arrive changes no rounding.
        outputs, is_whole = x.new_empty(len(routes.pairs), x.shape[1]), self._experts.holds_all(layer)
        if not is_whole:
            outputs, x, *kept = self.graphs.kept(outputs, x, *vars(routes).values())
            routes = Routes(*kept)
            self.graphs.outside(partial(self._fetch, layer, x, biases, routes, routes.experts.view(-1)))
        self._kernels.feed_experts(x, self._experts.at_hand(layer), biases, routes, self._activation, outputs)
        if not is_whole:
            self.graphs.outside(partial(self._feed_the_rest, layer, x, biases, routes, outputs))
        return outputs

    def interrupt(self) -> None:
        """Makes the pass under way, and any later one, raise `CancelledError`. Any thread may call it."""
        self._streamer.interrupted = True

    def close(self) -> None:
        if self.draft:
            self.draft.close()
        with self._device.computing():
            self._let_go()
            self._host.close()
            for cache in self._caches.values():
                cache.close()
            self._experts.close()
            self._streamer.shed(None)

    def _let_go(self) -> None:
        """Afterwards nothing here uses any weight or cache, and they may move."""
        self._host.settle()
        self.graphs.clear()

    def _fetch(self, layer: int, x: Tensor, biases: ExpertBiases, routes: Routes, chosen: Tensor) -> None:
        """The host's share starts first, and the device's is launched while it computes."""
        routed, self._hosted = list(set(chosen.tolist())), None
        if hosted := self._experts.for_host(layer, routed, self._split.experts):
            weights = self._experts.in_ram(layer, hosted)
            self._hosted = self._host.start_experts(x, weights, biases, routes, self._activation)
        self._experts.fetch(layer, routed, hosted)

    def _feed_the_rest(self, layer: int, x: Tensor, biases: ExpertBiases, routes: Routes, outputs: Tensor) -> None:
        for experts in self._experts.arrivals(layer):
            self._kernels.feed_experts(x, experts, biases, routes, self._activation, outputs)
        if self._hosted:
            self._hosted(outputs)

    def _upload(self, packed: Packed) -> Tensor:
        tokens, size_bytes = packed.tokens, packed.size_bytes
        if size_bytes > len(self._staging):
            self._staging = self._device.allocate_host(2 * size_bytes)
        (_, embeddings), *beside = packed.rows
        self._streamer.look_up(tokens, self._staging[embeddings].reshape(len(tokens), -1))
        for table, place in beside:  # Large, and so left on disk.
            read_rows(table, dict(enumerate(tokens)), self._staging[place].reshape(len(tokens), -1))
        for name, array in packed.arrays.items():
            self._staging[packed.places[name]] = array.ravel().view(np.uint8)
        data = torch.empty(size_bytes, dtype=torch.uint8, device=self._device.torch_device)
        self._device.compute.upload(data, self._staging[:size_bytes])
        return data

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
