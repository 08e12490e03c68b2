"""The four ordering rules, on the simulated device, with weights whose every value is their block's number."""

import errno
import os
import threading
import time
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from ragserve.device.cpu import CpuDevice
from ragserve.errors import ModelError
from ragserve.prefetch import blocks as blocks_module
from ragserve.prefetch.blocks import Block
from ragserve.prefetch.streamer import WeightStreamer
from ragserve.records import no_progress
from ragserve.weights.headers import read_safetensors
from ragserve.weights.stored import read_matrix
from tests import tiny
from tests.placement.shapes import MODEL
from tests.simulated import SimulatedDevice


def numbered_blocks(path, count):
    save_file({str(number): torch.full((8, 40), float(number)) for number in range(count)}, path)
    tensors = read_safetensors([path])
    return {str(number): Block({"w": tensors[str(number)]}) for number in range(count)}


def place(streamer, device, blocks, pattern, **changes):
    placement = tiny.placement(replace(MODEL, block_bytes=tuple(blocks)), device, pattern, **changes)
    streamer.shed(placement)
    streamer.load(placement, no_progress)


def one_pass(streamer, device, count, order=None):
    seen = []
    with device.computing():
        for index in order or range(count):
            with streamer.acquire(str(index)) as matrices:
                time.sleep(0.001)  # Lets the loaders run as far ahead as they are allowed to.
                seen.append(matrices["w"].dense(torch.float32).mean())
    return [float(value) for value in seen]


@pytest.fixture
def reads(monkeypatch):
    counted, read_into = [], blocks_module.read_into
    monkeypatch.setattr(
        blocks_module, "read_into", lambda *args: (counted.append(threading.current_thread()), read_into(*args))[1]
    )
    return counted


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("pattern", ["d", "r", "gd", "grd"])
@pytest.mark.parametrize(("count", "slots"), [(5, 1), (5, 2), (7, 3), (2, 3)])
def test_every_block_arrives_whole_and_in_turn(tmp_path, count, slots, pattern, seed):
    device, blocks = SimulatedDevice(seed=seed), numbered_blocks(tmp_path / "w", count)
    streamer = WeightStreamer(device, blocks, [blocks["0"]])
    place(streamer, device, blocks, pattern, slots=slots)
    assert [one_pass(streamer, device, count) for _ in range(3)] == [list(range(count))] * 3
    streamer.shed(None)


@pytest.mark.parametrize("pattern", ["d", "grd"])
def test_a_block_asked_for_out_of_turn_is_still_the_right_one(tmp_path, pattern):
    device, blocks, order = SimulatedDevice(), numbered_blocks(tmp_path / "w", 6), [4, 1, 1, 5, 0, 2]
    streamer = WeightStreamer(device, blocks, [blocks["0"]])
    place(streamer, device, blocks, pattern)
    assert one_pass(streamer, device, 6, order) == order
    streamer.shed(None)


def test_blocks_change_tiers_between_passes_and_all_memory_is_returned(tmp_path):
    device, blocks = SimulatedDevice(), numbered_blocks(tmp_path / "w", 6)
    streamer = WeightStreamer(device, blocks, [blocks["0"]])
    for pattern in ("g", "d", "rg", "gdr", "r"):
        place(streamer, device, blocks, pattern)
        assert one_pass(streamer, device, 6) == list(range(6))
    streamer.shed(None)
    assert (device.used_bytes, device.host_bytes) == (0, 0)


def test_the_loader_runs_on_into_the_next_pass(tmp_path, reads):
    device, blocks = CpuDevice(), numbered_blocks(tmp_path / "w", 4)
    streamer = WeightStreamer(device, blocks, [blocks["0"]])
    place(streamer, device, blocks, "d", slots=3)
    one_pass(streamer, device, 4)
    deadline = time.monotonic() + 10
    while len(reads) < 4 + 3 and time.monotonic() < deadline:
        time.sleep(0.01)
    streamer.shed(None)
    assert len(reads) == 4 + 3 and threading.current_thread() not in reads


def test_a_model_that_fits_is_never_read_again(tiny_llama, reads, monkeypatch):
    with tiny.rig(tiny_llama[0], CpuDevice()) as rig:
        reads.clear()
        monkeypatch.setattr("ragserve.prefetch.streamer.read_rows", None)
        rig.generate([tiny.prompt(20, seed) for seed in range(40)], 2)
    assert not reads


@pytest.mark.skipif(not hasattr(os, "O_DIRECT"), reason="this system has no direct reads")
def test_reads_are_direct_and_fall_back_where_that_is_refused(tmp_path, monkeypatch):
    tensor, flags_seen, real_open = numbered_blocks(tmp_path / "w", 3)["2"].tensors[0], [], os.open

    def refusing(path, flags):
        flags_seen.append(bool(flags & os.O_DIRECT))
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real_open(path, flags)

    monkeypatch.setattr(os, "open", refusing)
    assert (read_matrix(tensor).dense(torch.float32) == 2).all()
    assert flags_seen == [True, False]


@pytest.mark.parametrize("damage", ["removed", "replaced"])
def test_a_file_that_changes_is_an_error_and_never_other_weights(tmp_path, damage):
    device, blocks = SimulatedDevice(), numbered_blocks(tmp_path / "w", 6)
    streamer = WeightStreamer(device, blocks, [blocks["0"]])
    place(streamer, device, blocks, "d")
    (tmp_path / "w").unlink()
    if damage == "replaced":
        numbered_blocks(tmp_path / "w", 7)
    with pytest.raises(ModelError, match="restore the file"):
        one_pass(streamer, device, 6)
    streamer.shed(None)
