"""The real CUDA back end without a GPU: its calls go to stand-ins, and its tensors are fakes that know their device."""

import gc
import inspect
import logging
import math
import sys
from contextlib import contextmanager, nullcontext
from itertools import cycle
from types import SimpleNamespace
from unittest.mock import Mock, create_autospec, patch

import pynvml
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import ragserve.device
from ragserve.device import cuda, open_device
from ragserve.errors import DeviceError
from ragserve.generation import probe
from ragserve.generation.scheduling.pages import Move, Store
from ragserve.placement.layout import StateKind
from ragserve.units import GIB, MIB
from tests import tiny
from tests.device.choices import slow_down

needs_cuda_build = pytest.mark.skipif(torch.version.cuda is None, reason="fake CUDA tensors need torch's CUDA build")


class Runtime:
    """cudart's two calls, which take plain integers."""

    def __init__(self):
        self.pinned, self.most_bytes = {}, math.inf

    def cudaHostRegister(self, address, size, flags, /):
        assert all(type(value) is int for value in (address, size, flags)) and size and address not in self.pinned
        if sum(self.pinned.values()) + size > self.most_bytes:
            return 2
        self.pinned[address] = size
        return 0

    def cudaHostUnregister(self, address, /):
        del self.pinned[address]
        return 0


@pytest.fixture
def card(monkeypatch):
    """A 12 GiB card. Every stand-in refuses arguments that torch's own signature would."""
    card = SimpleNamespace(
        runtime=Runtime(), calls={}, capability=(8, 6), current=[], mode=FakeTensorMode(allow_non_fake_inputs=True)
    )
    card.pools, card.replays, card.capture_error = [], 0, None
    real_stream, real_event, real_graph = torch.cuda.Stream, torch.cuda.Event, torch.cuda.CUDAGraph

    class Stream:
        def __init__(self, *args, **kwargs):
            self.device = inspect.signature(real_stream.__new__).bind(real_stream, *args, **kwargs).arguments["device"]

        def wait_event(self, *args, **kwargs):
            event = inspect.signature(real_stream.wait_event).bind(self, *args, **kwargs).arguments["event"]
            assert event.stream is not None, "waiting on an unrecorded event does nothing"

    class Event:
        def __init__(self, *args, **kwargs):
            inspect.signature(real_event.__new__).bind(real_event, *args, **kwargs)
            self.stream = None

        def record(self, *args, **kwargs):
            self.stream = inspect.signature(real_event.record).bind(self, *args, **kwargs).arguments["stream"]

        def synchronize(self):
            assert self.stream is not None

    class Graph:
        def capture_begin(self, *args, **kwargs):
            options = inspect.signature(real_graph.capture_begin).bind(self, *args, **kwargs).arguments
            assert options["capture_error_mode"] != "global", "the loader threads would spoil the capture"
            card.pools.append(options["pool"])

        def capture_end(self):
            if card.capture_error:
                raise card.capture_error

        def replay(self):
            card.replays += 1

        def reset(self):
            assert real_graph.reset

    @contextmanager
    def stream(queue):
        assert isinstance(queue, Stream)
        with card.mode:
            yield

    behaviours = {
        "device_count": lambda: 1,
        "get_device_name": lambda device: "Stand-in 12GB",
        "get_device_capability": lambda device: card.capability,
        "get_device_properties": lambda device: SimpleNamespace(multi_processor_count=28, uuid="0123-abcd"),
        "graph_pool_handle": lambda: object(),
        "mem_get_info": lambda device: (12 * GIB - 300 * MIB, 12 * GIB),
        "memory_reserved": lambda device: 0,
        "set_per_process_memory_fraction": None,
        "synchronize": None,
        "empty_cache": None,
        "_sleep": None,
        "cudart": lambda: card.runtime,
        "stream": stream,
        "is_available": lambda: True,
    }
    card.calls = {
        name: create_autospec(getattr(torch.cuda, name), side_effect=does) for name, does in behaviours.items()
    }
    device = create_autospec(torch.cuda.device, side_effect=lambda device: nullcontext())
    # Only ragserve sees the stand-ins: torch itself must go on believing that there is no GPU.
    seen = SimpleNamespace(**card.calls, Stream=Stream, Event=Event, CUDAGraph=Graph, device=device)

    class Torch:
        cuda = seen

        def __getattr__(self, name):
            return getattr(torch, name)

    for module in (cuda, ragserve.device, sys.modules[slow_down.__module__]):
        monkeypatch.setattr(module, "torch", Torch())
    yield card
    gc.collect()


class RingWithoutThread:
    """Fills a slot when it is asked for, since two threads cannot use fake tensors at once."""

    def __init__(self, slots, blocks, fill):
        self._free, self._blocks, self._fill = list(slots), cycle(blocks), fill

    def take(self):
        slot, block = self._free.pop(0), next(self._blocks)
        self._fill(block, slot)
        slot.block = block
        return slot

    def release(self, slot, last_use):
        slot.last_use = last_use
        self._free.append(slot)

    def stop(self):
        pass


def run_every_kind_of_pass(folder, device, **options):
    with (
        patch("ragserve.prefetch.streamer.Ring", RingWithoutThread),
        tiny.rig(folder, device, "grd", kv_ram_pages=1, **options) as rig,
    ):
        sequences = [
            rig.submit(tiny.prompt(45), 3, presence_penalty=1.0),
            rig.submit(tiny.prompt(7), 3, temperature=1.0, top_p=0.9),
        ]
        # Fake tensors hold no values, so every token reads back as the bytes that the test leaves in their place.
        download = device.compute.download
        device.compute.download = lambda target, source: (download(target, source), target.fill(0))
        rig.drain()
        moves = [Move((Store.DEVICE, 0), (Store.RAM, 0)), Move((Store.RAM, 0), (Store.DEVICE, 1))]
        rig.runner.move([(StateKind.PAGES, move) for move in moves])
    return sequences


@needs_cuda_build
@pytest.mark.parametrize(
    ("name", "quantize"),
    [("llama", None), ("llama", "int4"), ("gemma2", "int8"), ("gemma3", None), ("phi3", None), ("gpt2", None)],
)
def test_prefill_and_decode_leave_no_tensor_on_the_cpu(card, tmp_path, name, quantize):
    tiny.write_model(tmp_path, name, torch.bfloat16)
    sequences = run_every_kind_of_pass(tmp_path, open_device("cuda"), quantize=quantize)
    assert [sequence.future.result(0) for sequence in sequences] == ["length", "length"]


@needs_cuda_build
def test_a_tensor_left_on_the_cpu_is_caught(card, tiny_llama, monkeypatch):
    arange = torch.arange
    monkeypatch.setattr(torch, "arange", lambda *args, device=None, **kwargs: arange(*args, **kwargs))
    with pytest.raises(RuntimeError, match=r"(?i)device"):
        run_every_kind_of_pass(tiny_llama[0], open_device("cuda"))


@needs_cuda_build
def test_the_gpu_checks_delays_reach_the_stream(card, tiny_llama):
    device = open_device("auto")
    slow_down(device, "compute")
    run_every_kind_of_pass(tiny_llama[0], device)
    assert card.calls["_sleep"].call_count > 20


def test_the_limit_leaves_room_for_the_context(card):
    device = open_device("cuda:0")
    assert device.memory().free_bytes == 12 * GIB
    device.limit(8 * GIB)
    share = card.calls["set_per_process_memory_fraction"].call_args.args[0]
    assert share * 12 * GIB == pytest.approx(8 * GIB - device.memory().context_bytes)
    assert device.memory().context_bytes > 300 * MIB


def test_host_memory_is_pinned_at_its_exact_size_until_its_last_view_goes(card):
    view = open_device("cuda").allocate_host(3 * MIB)[100:]
    assert list(card.runtime.pinned.values()) == [3 * MIB]
    del view
    assert not card.runtime.pinned


@pytest.mark.parametrize("held_mib", [1000, 4000])
def test_weights_give_way_to_the_buffers_of_a_pass_where_little_can_be_pinned(card, caplog, held_mib):
    card.runtime.most_bytes, device = GIB, open_device("cuda")
    with caplog.at_level(logging.WARNING):
        weights = [device.allocate_host(100 * MIB, bulk=True) for _ in range(held_mib // 100)]
        slots = [device.allocate_host(100 * MIB) for _ in range(4)]
    assert all(buffer.ctypes.data in card.runtime.pinned for buffer in [*slots, weights[0]])
    assert len(caplog.records) == 1 and "could not pin" in caplog.text
    del weights, slots
    assert not card.runtime.pinned


def test_under_wsl_weights_leave_room_from_the_start_and_the_link_is_probed_unpinned_too(card, monkeypatch, tmp_path):
    monkeypatch.setattr(cuda, "_WSL_DEVICE", tmp_path)
    device = open_device("cuda")
    weights = [device.allocate_host(200 * MIB, bulk=True) for _ in range(8)]
    assert list(card.runtime.pinned) == [buffer.ctypes.data for buffer in weights[:2]]
    device.allocate = lambda size_bytes: range(size_bytes)
    device.compute.upload = lambda _, source: 1.0 if source.ctypes.data in card.runtime.pinned else 3.0
    monkeypatch.setattr(probe, "_best_s", lambda _, work: work())
    assert probe._link_rate(device, 1.0) == 2 * probe._link_rate(device, 0.5)


def test_a_card_without_bf16_gets_a_dtype_that_works(card):
    device = open_device("cuda")
    assert device.precision(torch.bfloat16, False).activations == torch.bfloat16
    card.capability = (7, 5)
    assert device.precision(torch.bfloat16, False).activations == torch.float16
    assert device.precision(torch.bfloat16, True).activations == torch.float32


def test_a_card_that_torch_has_no_code_for_is_named_with_the_build_that_has(card, caplog):
    card.capability = (6, 1)
    card.calls["synchronize"].side_effect = RuntimeError("CUDA error: no kernel image is available")
    with pytest.raises(DeviceError, match=r"sm_61: CUDA error: no kernel image.*CUDA 12\.6 build"):
        open_device("cuda")
    with pytest.raises(DeviceError, match=r"CUDA 12\.6 build"):
        open_device("auto", needs_gpu=True)
    assert open_device("auto").memory() is None and "CUDA 12.6 build" in caplog.text


def test_a_card_that_is_full_at_the_start_is_explained(card):
    card.calls["synchronize"].side_effect = RuntimeError("CUDA error: out of memory")
    with pytest.raises(DeviceError, match="too little free memory"):
        open_device("cuda")


def test_a_thread_that_waits_for_an_event_names_the_events_card(card):
    card.calls["device_count"].side_effect = lambda: 2
    event = open_device("cuda:1").weights.record()
    cuda.torch.cuda.device.reset_mock()
    event.synchronize()
    cuda.torch.cuda.device.assert_called_once_with(torch.device("cuda", 1))


def test_graphs_share_a_pool_only_with_one_that_lives(card):
    device = open_device("cuda")
    first = device.capture(None)
    first.end()
    device.capture(first).end()
    device.capture(None).end()
    assert card.pools[0] is card.pools[1] is not card.pools[2]


def test_energy_counts_from_opening_on_the_card_with_that_uuid(card, monkeypatch):
    used_mj = {"GPU-0123-abcd": iter([7_000, 9_500])}
    stand_ins = {
        "nvmlInit": None,
        "nvmlDeviceGetHandleByUUID": used_mj.get,
        "nvmlDeviceGetTotalEnergyConsumption": next,
    }
    for name, does in stand_ins.items():
        monkeypatch.setattr(pynvml, name, create_autospec(getattr(pynvml, name), side_effect=does))
    device = open_device("cuda")
    assert device.energy_j() == 2.5
    pynvml.nvmlDeviceGetTotalEnergyConsumption.side_effect = pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
    assert device.energy_j() is None
    assert open_device("cuda").energy_j() is None


def test_a_missing_card_is_named(card):
    with pytest.raises(DeviceError, match="no cuda:3"):
        open_device("cuda:3")


@pytest.mark.parametrize(
    ("build", "driver", "advice"),
    [
        (None, True, "CPU-only build; install torch's CUDA build"),
        ("13.0", False, "install NVIDIA's driver"),
        ("13.0", True, "driver 580 or later for CUDA 13.0"),
    ],
)
def test_without_a_gpu_the_message_says_what_to_install(monkeypatch, caplog, build, driver, advice):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", build)
    monkeypatch.setattr(ragserve.device, "Path", lambda path: Mock(exists=lambda: driver))
    monkeypatch.setattr("shutil.which", lambda program: None)
    with pytest.raises(DeviceError, match=advice):
        open_device("cuda")
    with pytest.raises(DeviceError, match=advice):
        open_device("auto", needs_gpu=True)
    assert open_device("auto").memory() is open_device("cpu", needs_gpu=True).memory() is None
    assert (advice in caplog.text) == driver
