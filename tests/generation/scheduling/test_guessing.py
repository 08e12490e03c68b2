from dataclasses import replace

import pytest

from ragserve.device.cpu import CpuDevice
from ragserve.errors import ModelError
from ragserve.generation.scheduling.guessing import DraftModel
from ragserve.generation.scheduling.sequence import Guess
from ragserve.models.source import ModelSource, chat_format, open_draft
from ragserve.placement.costs import PassCosts
from ragserve.records import no_progress
from ragserve.weights.fetching import open_checkpoint
from tests import tiny, tiny_gguf
from tests.simulated import SimulatedDevice

PROMPTS = [tiny.prompt(length) for length in (150, 12)]


@pytest.fixture(autouse=True)
def steady_costs(monkeypatch):
    """What pays is decided by the stated rates, and not by how busy this machine is."""
    monkeypatch.setattr(PassCosts, "corrected", lambda self, *observed: self)
    monkeypatch.setattr(Guess, "by_model", lambda token, probability: Guess(token, -5))  # No random model is sure.


@pytest.mark.parametrize("name", ["llama", "qwen3_5_moe", "gemma2"])
def test_a_model_that_drafts_for_itself_is_always_right(tmp_path, name):
    theirs = tiny.write_model(tmp_path, name)
    with tiny.rig(tmp_path, CpuDevice(exact=True), "d", draft=tmp_path) as rig:
        outputs, counters = rig.generate(PROMPTS, 16), rig.engine.counters
    assert outputs == [tiny.reference(theirs, prompt, 16)[0] for prompt in PROMPTS]
    assert counters.accepted_tokens >= 22


def test_a_useless_draft_model_changes_no_output_and_its_bytes_are_planned(tiny_llama, tmp_path):
    (folder, theirs), device = tiny_llama, SimulatedDevice()
    tiny.write_model(tmp_path, "lfm2", vocab_size=tiny.VOCABULARY + 40, num_hidden_layers=3)
    with tiny.rig(folder, device, "d", draft=tmp_path) as rig:
        outputs, counters = rig.generate(PROMPTS, 10), rig.engine.counters
        assert device.peak_bytes <= sum(rig.engine.adapter.plan.gpu_bytes.values())
        assert rig.engine.scheduler._draft_model._states.in_use == 0
    assert outputs == [tiny.reference(theirs, prompt, 10)[0] for prompt in PROMPTS]
    assert counters.drafted_tokens > 20


def test_the_draft_model_is_not_asked_where_it_costs_as_much_as_it_saves(tiny_llama, monkeypatch):
    monkeypatch.setattr(tiny, "MACHINE", replace(tiny.MACHINE, disk_bytes_per_s=1e15))
    with tiny.rig(tiny_llama[0], CpuDevice(), "r", draft=tiny_llama[0]) as rig:
        monkeypatch.setattr(DraftModel, "guess", lambda *arguments: pytest.fail("it was asked"))
        assert len(rig.generate(PROMPTS, 8)[0]) == 8


def test_a_draft_model_with_another_vocabulary_is_refused(tmp_path):
    model = tiny_gguf.plain_llama(tmp_path)
    tokens = [*tiny_gguf.TOKENS[::-1], *(f"[PAD{number}]" for number in range(len(tiny_gguf.TOKENS), tiny.VOCABULARY))]
    same = str(tiny_gguf.write_gguf(tmp_path / "same.gguf", model))
    other = str(tiny_gguf.write_gguf(tmp_path / "other.gguf", model, metadata={"tokenizer.ggml.tokens": tokens}))
    source = ModelSource.of(open_checkpoint(same, no_progress), 256, None)
    assert open_draft(same, source, chat_format(source.checkpoint), no_progress).stored.config == source.stored.config
    with pytest.raises(ModelError, match="another vocabulary"):
        open_draft(other, source, chat_format(source.checkpoint), no_progress)
