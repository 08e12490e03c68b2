"""Gives the decoder each block and expert, with whatever is to compute it in this pass. The generation thread owns it.

Only weights that stay where they are on the device can be part of a graph. All others are used outside it,
but for experts: the graph finds those by a table, which is brought up to date just before.
"""

from collections.abc import Callable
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
    def __init__(
        self, device: Device, graphs: Graphs, streamer: WeightStreamer, experts: ExpertCache, activation: Activation
    ) -> None:
        self.graphs, self.host = graphs, HostExecutor(device)
        self._kernels, self._streamer, self._experts, self._activation = device.kernels, streamer, experts, activation
        self._host_share = 0.0
        self._hosted: Callable[[Tensor], None] | None = None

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
        outputs, is_whole = x.new_empty(len(routes.pairs), x.shape[1]), self._experts.holds_all(layer)
        if not is_whole:
            outputs, x, *kept = self.graphs.kept(outputs, x, *vars(routes).values())
            routes = Routes(*kept)
            self.graphs.outside(partial(self._fetch, layer, x, biases, routes, routes.experts.view(-1)))
        self._kernels.feed_experts(x, self._experts.at_hand(layer), biases, routes, self._activation, outputs)
        if not is_whole:
            self.graphs.outside(partial(self._feed_the_rest, layer, x, biases, routes, outputs))
        return outputs

    def _fetch(self, layer: int, x: Tensor, biases: ExpertBiases, routes: Routes, chosen: Tensor) -> None:
        """The host's share starts first, and the device's is launched while it computes."""
        routed, self._hosted = list(set(chosen.tolist())), None
        if hosted := self._experts.for_host(layer, routed, self._host_share):
            weights = self._experts.in_ram(layer, hosted)
            self._hosted = self.host.start_experts(x, weights, biases, routes, self._activation)
        self._experts.fetch(layer, routed, hosted)

    def _feed_the_rest(self, layer: int, x: Tensor, biases: ExpertBiases, routes: Routes, outputs: Tensor) -> None:
        for experts in self._experts.arrivals(layer):
            self._kernels.feed_experts(x, experts, biases, routes, self._activation, outputs)
        if self._hosted:
            self._hosted(outputs)
