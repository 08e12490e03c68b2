"""What every device must do. The GPU check runs these on the card."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from ragserve.generation.running.kv_cache import KvCache
from ragserve.generation.scheduling.pages import Move, Store
from ragserve.kernels.trials import random_matrix
from ragserve.units import MIB
from ragserve.weights.formats import BF16, Q4_K, Q8_0
from tests.device.choices import DEVICES, OWN_MEMORY_DEVICES, make_device


@pytest.fixture(params=DEVICES)
def device(request):
    return make_device(request.param)


def test_bytes_go_up_on_one_stream_through_compute_and_down_on_another(device):
    source, result = device.allocate_host(MIB), device.allocate_host(MIB)
    source[:] = np.arange(MIB) % 251
    buffer = device.allocate(MIB)
    device.weights.wait(device.compute.record())
    device.weights.upload(buffer, source)
    device.compute.wait(device.weights.record())
    with device.computing():
        buffer.add_(1)
    device.kv.wait(device.compute.record())
    device.kv.download(result, buffer)
    device.kv.record().synchronize()
    assert (result == source + 1).all()


def test_new_memory_is_zero_and_host_memory_is_aligned_and_exact(device):
    with device.computing():
        device.allocate(MIB).fill_(7)
        assert not device.allocate(MIB).any()
    host = device.allocate_host(3 * MIB + 1)
    assert (host.ctypes.data % 4096, host.nbytes) == (0, 3 * MIB + 1)


@pytest.mark.parametrize("format", [BF16, Q8_0, Q4_K], ids=lambda format: format.name)
def test_products_match_the_expanded_matrix(device, format):
    matrix, x = random_matrix(format, 70, 256), torch.randn(5, 256)
    expected = x @ matrix.dense(torch.float32).T
    with device.computing():
        on = device.torch_device
        product = device.kernels.products(x.to(on), [replace(matrix, data=matrix.data.to(on))])[0].cpu()
    assert (product - expected).norm() < (0.02 if format.layout else 1e-5) * expected.norm()


@pytest.mark.parametrize("name", OWN_MEMORY_DEVICES)
def test_the_limit_is_enforced_on_the_allocator(name):
    device = make_device(name)
    device.settle()
    device.limit(device.memory().context_bytes + 256 * MIB)
    assert len(device.allocate(16 * MIB)) == 16 * MIB
    with pytest.raises(torch.OutOfMemoryError):
        device.allocate(300 * MIB)


def test_kv_pages_survive_every_route_between_tiers(device, tmp_path):
    on_device, in_ram, on_disk = ([(store, place) for place in range(4)] for store in Store)
    with device.computing():
        cache = KvCache(device, dict.fromkeys("abc", ((2, 2, 16, 8), torch.float32)), tmp_path)
        cache.resize(4, 4)
        for number, layer in enumerate(cache.tensors.values()):
            layer.copy_(torch.arange(4.0, device=device.torch_device).view(4, 1, 1, 1, 1) + 10 * number + 1)
        routes = [(on_device[0], in_ram[0]), (in_ram[0], on_disk[0]), (on_device[1], in_ram[0])]
        routes += [(on_device[2], on_disk[1]), (on_device[3], on_disk[2])]
        cache.move([Move(*route) for route in routes])
        assert not list(tmp_path.iterdir()), "the spill file must have no name"
        for layer in cache.tensors.values():
            layer.zero_()
        routes = [
            (on_disk[0], on_device[3]),
            (on_disk[1], on_device[1]),
            (in_ram[0], on_device[2]),
            (on_disk[2], on_device[0]),
        ]
        cache.move([Move(*route) for route in routes])
        pages = torch.stack([*cache.tensors.values()]).flatten(2).cpu()
        cache.close()
    assert pages.amin(2).tolist() == pages.amax(2).tolist() == [[4, 3, 2, 1], [14, 13, 12, 11], [24, 23, 22, 21]]


def test_resizing_keeps_the_pages_that_remain(device, tmp_path):
    with device.computing():
        cache = KvCache(device, dict.fromkeys("ab", ((2, 2, 16, 8), torch.float32)), tmp_path)
        cache.resize(2, 1)
        cache.tensors["b"].fill_(5)
        cache.move([Move((Store.DEVICE, 1), (Store.RAM, 0))])
        cache.resize(1, 0)
        cache.resize(3, 0)
        assert cache.tensors["b"].flatten(1).mean(1).tolist() == [5, 0, 0]
