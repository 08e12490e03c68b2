"""Ingests beside a simulated GPU."""

import numpy as np
import pytest
import torch

import ragserve.device
from ragserve import RagPipeline
from ragserve.index import database
from ragserve.ingest import gpu
from ragserve.units import GIB, MIB
from tests.models.thinkers import chat_for
from tests.simulated import SimulatedDevice
from tests.tiny import write_model

EMBEDDER, SCORER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
WEIGHTS_BYTES = 40 * MIB


@pytest.fixture
def devices(monkeypatch):
    """Each device that has been opened."""
    opened = []
    monkeypatch.setattr(ragserve.device, "open_device", lambda *_: opened.append(SimulatedDevice()) or opened[-1])
    monkeypatch.setattr(gpu, "LARGE_CHARS", 100)
    monkeypatch.setattr(gpu, "host_memory", lambda: (64 * GIB, 64 * GIB))
    return opened


@pytest.fixture
def ingest(tmp_path, write):
    def ingest(words=40, started=False, **settings):
        """The stored vector."""
        folder = tmp_path / f"index{len(list(tmp_path.iterdir()))}"
        with RagPipeline(index=folder, embedder=EMBEDDER, scorer=SCORER, **settings) as rag:
            if started:
                rag.parts.start(create_index=True)
            assert rag.ingest(write("a.txt", "leave " * words)).added == 1
        with database.reading(folder) as db:
            return database.unpack([db.execute("SELECT vector FROM vectors").fetchone()[0]])[0]

    return ingest


def test_a_large_ingest_gets_the_cpus_vectors_from_the_card_and_then_leaves_it(devices, ingest):
    on_card, on_cpu = ingest(gpu_memory="300MiB"), ingest(gpu_memory="100MiB")
    assert WEIGHTS_BYTES < devices[0].peak_bytes <= devices[0].limit_bytes == 300 * MIB
    assert devices[0].used_bytes == devices[1].peak_bytes == 0
    assert on_card @ on_cpu > 0.998


@pytest.mark.parametrize("settings", [{"words": 5}, {"ram": "3GiB"}], ids=["small", "little RAM"])
def test_the_card_is_not_opened_without_need_or_without_ram_for_its_libraries(devices, ingest, settings):
    ingest(**settings)
    assert not devices


def test_the_cpu_goes_on_if_the_card_fills_up(devices, ingest, monkeypatch, caplog):
    def full(self, tensor):
        raise torch.OutOfMemoryError("out of memory")

    monkeypatch.setattr(SimulatedDevice, "adopt", full)
    assert np.array_equal(ingest(), ingest(ram="3GiB"))
    assert "so the CPU goes on" in caplog.text


@pytest.mark.parametrize(("gpu_mib", "is_used"), [(1000, True), (250, False)])
def test_beside_a_generator_the_card_is_used_only_if_the_plan_has_room(devices, ingest, tmp_path, gpu_mib, is_used):
    write_model(folder := tmp_path / "model", "llama")
    chat_for("").backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    ingest(started=True, model=str(folder), gpu_memory=f"{gpu_mib}MiB")
    generators, embedders = devices
    assert (embedders.peak_bytes > WEIGHTS_BYTES) == is_used
    assert generators.peak_bytes + embedders.peak_bytes <= gpu_mib * MIB
