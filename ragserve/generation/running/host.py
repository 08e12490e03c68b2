"""The host as a second executor: a few tokens go down to weights in RAM, where many would bring the weights up.

The generation thread owns it and makes every copy. A thread of its own computes, beside the launches for the GPU.
Two waits order the work. The host reads nothing before its download has finished, and nothing is uploaded before the
host has written it. A buffer is free to be written by then, as the download was queued behind its last upload.
"""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ragserve.device.base import Device
from ragserve.generation.running.packing import laid_out
from ragserve.kernels.table import Activation, ExpertBiases, ExpertWeights, Routes
from ragserve.weights.formats import Matrix


class HostExecutor:
    """`kernels` is the device's table, but for products, which it takes with matrices that lie in RAM."""

    def __init__(self, device: Device) -> None:
        self.kernels = replace(device.kernels, products=self._products)
        self.multiplied_bytes = 0
        self._started: list[Future[None]] = []
        self._biases: dict[int, Tensor] = {}
        self._device, self._thread = device, ThreadPoolExecutor(1, "ragserve-host")
        self._buffers = {"down": device.allocate_host(0), "up": device.allocate_host(0)}

    def start_experts(
        self, x: Tensor, experts: ExpertWeights, biases: ExpertBiases, routes: Routes, activation: Activation
    ) -> Callable[[Tensor], object]:
        """As `feed_experts`, for experts in RAM. What it returns waits, and sets those rows of a device tensor."""
        for bias in biases:  # They never change, so each is downloaded once.
            if id(bias) not in self._biases:
                self._biases[id(bias)] = torch.from_numpy(self._download(bias)[0].numpy().copy())
        x, *indices = self._download(x, routes.experts, routes.pairs, routes.bounds)
        routes, biases = Routes(routes.weights, *indices), [self._biases[id(bias)] for bias in biases]
        at_hand = experts.addresses.numpy()[:, 0] != 0
        pairs = np.flatnonzero(at_hand[routes.experts.numpy()])
        expert_bytes = sum(form.format.size_bytes(form.rows * form.columns) for form in experts.forms)
        self.multiplied_bytes += int(at_hand.sum()) * expert_bytes
        rows, places = self._stage("up", [((len(pairs), x.shape[1]), x.dtype), (pairs.shape, torch.int64)])

        def compute() -> None:
            out = torch.empty(len(routes.pairs), x.shape[1])
            self._device.host_kernels.feed_experts(x.float(), experts, biases, routes, activation, out)
            rows.copy_(out[places.copy_(torch.from_numpy(pairs))])

        computing = self._start(compute)
        return lambda outputs: outputs.index_copy_(0, *self._upload(computing, [places, rows]))

    def close(self) -> None:
        self._thread.shutdown()

    def settle(self) -> None:
        """Waits for any work that a failed pass has left, which may be reading weights."""
        wait(self._started)

    def _products(self, x: Tensor, matrices: Sequence[Matrix]) -> list[Tensor]:
        [inputs] = self._download(x)
        self.multiplied_bytes += sum(matrix.data.nbytes for matrix in matrices)
        staged = self._stage("up", [((len(x), matrix.rows), x.dtype) for matrix in matrices])

        def compute() -> None:
            for room, output in zip(staged, self._device.host_kernels.products(inputs.float(), matrices), strict=True):
                room.copy_(output)

        return self._upload(self._start(compute), staged)

    def _start(self, compute: Callable[[], None]) -> Future[None]:
        self._started = [self._thread.submit(torch.inference_mode()(compute))]
        return self._started[0]

    def _download(self, *tensors: Tensor) -> list[Tensor]:
        self.settle()
        staged, stream = self._stage("down", [(tuple(t.shape), t.dtype) for t in tensors]), self._device.compute
        for room, tensor in zip(staged, tensors, strict=True):
            stream.download(_bytes(room).numpy(), _bytes(tensor.contiguous()))
        stream.record().synchronize()
        return staged

    def _upload(self, computing: Future[None], staged: list[Tensor]) -> list[Tensor]:
        computing.result()
        tensors = [torch.empty(room.shape, dtype=room.dtype, device=self._device.torch_device) for room in staged]
        for room, tensor in zip(staged, tensors, strict=True):
            self._device.compute.upload(_bytes(tensor), _bytes(room).numpy())
        return tensors

    def _stage(self, way: str, forms: list[tuple[tuple[int, ...], torch.dtype]]) -> list[Tensor]:
        """Room for such tensors in host memory that the device copies at full speed."""
        places = laid_out([math.prod(shape) * dtype.itemsize for shape, dtype in forms])
        if places[-1].stop > len(self._buffers[way]):
            self._buffers[way] = self._device.allocate_host(2 * places[-1].stop)
        rooms = (torch.from_numpy(self._buffers[way][place]) for place in places)
        return [room.view(dtype).view(shape) for room, (shape, dtype) in zip(rooms, forms, strict=True)]


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)
