"""Gives the decoder each block and expert, with whatever is to compute it in this pass. The generation thread owns it.

Only weights that stay where they are on the device can be part of a graph. All others are used outside it.
"""

from functools import partial

from torch import Tensor

from ragserve.device.base import Device
from ragserve.generation.running.graphs import Graphs
from ragserve.generation.running.host import HostExecutor
from ragserve.kernels.table import Activation, ExpertBiases, Routes
from ragserve.models.decoder import BlockWork
from ragserve.placement.layout import Split
from ragserve.prefetch.experts import ExpertCache
from ragserve.prefetch.streamer import WeightStreamer


class Dispatcher:
    def __init__(self, device: Device, streamer: WeightStreamer, experts: ExpertCache, activation: Activation) -> None:
        self.graphs, self.host = Graphs(device), HostExecutor(device)
        self._kernels, self._streamer, self._experts, self._activation = device.kernels, streamer, experts, activation
        self._host_share = 0.0

    def divide(self, split: Split) -> None:
        self._streamer.leave_in_ram(split.blocks)
        self._host_share = split.experts

    def let_go(self) -> None:
        """Afterwards nothing here uses any weight or cache, and they may move."""
        self.host.settle()
        self.graphs.clear()

    def use(self, key: str, work: BlockWork) -> None:
        def acquired() -> None:
            with self._streamer.acquire(key) as matrices:
                work(self.host.kernels if self._streamer.is_left_in_ram(key) else self._kernels, matrices)

        if self._streamer.is_resident(key):
            acquired()
        else:
            self.graphs.outside(acquired)

    def feed_experts(self, layer: int, x: Tensor, biases: ExpertBiases, routes: Routes) -> Tensor:
        # Each pair has its own row, so the order in which experts arrive changes no rounding.
        tensors = x.new_empty(len(routes.pairs), x.shape[1]), x, *vars(routes).values()
        if self._experts.holds_all(layer):
            self._feed(layer, biases, *tensors)
            return tensors[0]
        return self.graphs.outside(partial(self._feed, layer, biases), *tensors)[0]

    def _feed(self, layer: int, biases: ExpertBiases, outputs: Tensor, x: Tensor, *route_tensors: Tensor) -> None:
        """The host's share starts first, and the device's is launched while it computes."""
        routes = known = Routes(*route_tensors)
        hosted = finish = None
        if self._host_share and not self._experts.holds_all(layer):
            host_biases = self.host.copies_of(biases)
            host_x, known = self.host.download(x, routes)
            if hosted := self._experts.for_host(layer, known, self._host_share):
                finish = self.host.start_experts(host_x, hosted, host_biases, known, self._activation)
        for experts in self._experts.fetch(layer, known, hosted.matrices if hosted else ()):
            self._kernels.feed_experts(x, experts, biases, routes, self._activation, outputs)
        if finish:
            finish(outputs)
