"""The simulated device's graphs, as strict as a card's.

Capturing runs nothing. A replay repeats the same operations on the same memory, with the same Python numbers. It is an
error for a region to read a value back or to read host memory, and for memory that it uses to be freed before a replay.
As in torch 2.14, every graph uses its stream's cuBLAS workspace, and the end of any one of them frees it.
"""

import threading
import weakref
from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from ragserve.kernels.carry import Carry
from ragserve.kernels.table import REFERENCE, Batch, Span

_READS = {"item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__float__", "__index__"}


class RaceError(BaseException):
    """Not an Exception, so that nothing in the product can swallow it."""


def tensors_in(values):
    flat = (item for value in values for item in (value if isinstance(value, list | tuple) else [value]))
    return [item for item in flat if isinstance(item, torch.Tensor)]


class _Address:
    """A tensor as a graph knows it: where it lies, without keeping it alive."""

    def __init__(self, tensor):
        self._storage, self._dtype = weakref.ref(tensor.untyped_storage()), tensor.dtype
        self._layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self):
        if (storage := self._storage()) is None:
            raise RaceError("a graph is replayed after memory that it uses was freed")
        with torch._C._DisableTorchDispatch():
            return torch.empty(0, dtype=self._dtype).set_(storage, *self._layout)


class _NoReads(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in _READS:
            raise RaceError(f"the host waits for {function.__name__} in a captured region")
        return function(*args, **(kwargs or {}))


class SimulatedGraph(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self._device, self._steps, self._pool = device, [], []
        self._capture = ExitStack()
        self._capture.enter_context(self)
        self._capture.enter_context(_NoReads())
        if find_spec("triton"):  # A CPU build of torch brings none.
            self._capture.enter_context(mock.patch("triton.KernelInterface.__getitem__", self._launcher()))
        device.capturing_thread, self._workspace = threading.get_ident(), device.workspace
        self.drop = weakref.finalize(self, lambda: setattr(device, "workspace", device.workspace + 1))

    def end(self):
        self._device.capturing_thread = None
        self._capture.close()

    def replay(self):
        if self._workspace != self._device.workspace:
            raise RaceError("a graph is replayed after another took its workspace with it")
        for step in self._steps:
            work, arguments, options, outputs = tree_map_only(_Address, _Address.tensor, step)
            results = work(*arguments, **options)
            for output, result in zip(outputs, tensors_in([results]), strict=False):
                output.copy_(result)

    def record(self, work, arguments, options, outputs=()):
        for tensor in tensors_in(tree_leaves((arguments, options))):
            if tensor.numel() and not self._device.allocation_of(tensor):
                raise RaceError(f"{work} reads host memory in a captured region")
        self._steps.append(tree_map_only(torch.Tensor, _Address, (work, arguments, options, list(outputs))))

    def _launcher(self):
        def launcher(kernel, grid):
            return lambda *args, **options: self.record(kernel.run, args, options | {"grid": grid, "warmup": False})

        return launcher

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with self:
            if (result := operation.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if operation.is_view or operation is torch.ops.aten._unsafe_view.default:
            return operation(*args, **kwargs)
        if operation._schema.is_mutable:
            self.record(operation, args, kwargs)
            return kwargs.get("out", args[0])
        shapes = operation(*tree_map(_on_meta, args), **tree_map(_on_meta, kwargs))
        result = tree_map_only(torch.Tensor, self._allocate, shapes)
        if "empty" not in operation.__name__:
            self.record(operation, args, kwargs, tensors_in([result]))
        return result

    def _allocate(self, like):
        self._pool.append(torch.empty_strided(like.shape, like.stride(), dtype=like.dtype))
        return self._pool[-1].fill_(torch.nan) if like.is_floating_point() else self._pool[-1]


def _on_meta(value):
    if isinstance(value, torch.Tensor):
        with torch._C._DisableTorchDispatch():
            return value.to("meta")
    return torch.device("meta") if isinstance(value, torch.device) else value


def _launched(kernel, empty_output):
    """As on a card, it is one launch, and learns its batch from the device's tables alone."""

    def from_tables(batch):
        spans, carries = batch.span_table.tolist(), batch.carry_table.tolist()
        return replace(batch, spans=[Span(*row) for row in spans], carries=[Carry(*row) for row in carries])

    def run(*arguments):
        return kernel(*(from_tables(own) if isinstance(own, Batch) else own for own in arguments))

    def launch(*arguments):
        if not isinstance(graph := _get_current_dispatch_mode(), SimulatedGraph):
            return run(*arguments)
        output = empty_output(*arguments)
        graph.record(run, arguments, {}, tensors_in([output]))
        return output

    return launch


REPLAYABLE = replace(
    REFERENCE,
    attend=_launched(REFERENCE.attend, lambda x, *_: x.new_empty(x.shape)),
    convolve=_launched(REFERENCE.convolve, lambda x, *_: x.new_empty(x.shape)),
    delta_rule=_launched(REFERENCE.delta_rule, lambda x, *rest: x.new_empty(len(x), rest[-1].widths[2])),
    feed_experts=_launched(REFERENCE.feed_experts, lambda *_: None),
    replayable=True,
)
