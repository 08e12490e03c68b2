"""Every family gives transformers' logits. The GPU check runs these on the card."""

import pytest
import torch

from ragserve.placement.layout import Tuning
from tests import tiny
from tests.device.choices import DEVICES, GPU_DEVICES, make_device

# Past every window and original context; one that grows past long RoPE's switch; two that attend as one padded group.
PROMPTS = [tiny.prompt(length) for length in (70, 30, 13, 11)]
STEPS = 4
PATTERNS = {"cpu": ["r", "d"], "simulated": ["grd"], "cuda": ["g", "grd"]}


@pytest.fixture(scope="module", params=tiny.MODELS)
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    theirs = tiny.write_model(folder, request.param, torch.float32, shard_size="60KB")
    return folder, [tiny.reference(theirs, prompt, STEPS) for prompt in PROMPTS]


@pytest.mark.parametrize(("device", "pattern"), [(d, p) for d in DEVICES for p in PATTERNS.get(d, ["grd"])])
def test_logits_match_transformers_alone_and_in_a_mixed_batch(model, device, pattern):
    folder, references = model
    with tiny.rig(folder, make_device(device), pattern, tuning=Tuning(batch=4)) as rig:
        rig.record_logits()
        alone = 0 if device == "simulated" else 1  # It has the reference kernels, and is there to check copies.
        sequences = [rig.submit(prompt, STEPS, cache_salt="alone") for prompt in PROMPTS[:alone]]
        rig.drain()
        sequences += [rig.submit(prompt, STEPS) for prompt in reversed(PROMPTS)]
        rig.drain()
    for sequence, (tokens, logits) in zip(sequences, [*references[:alone], *reversed(references)], strict=True):
        ours = torch.stack([rig.logits[sequence, step].cpu() for step in range(STEPS)])
        torch.testing.assert_close(ours, logits, atol=2e-3 if device in GPU_DEVICES else 2e-4, rtol=0)
        assert sequence.output == tokens


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_sixteen_bit_checkpoints_match_too(tmp_path, device, dtype):
    _, logits = tiny.reference(tiny.write_model(tmp_path, "qwen2", dtype), PROMPTS[0], 1)
    with tiny.rig(tmp_path, make_device(device), "grd") as rig:
        rig.record_logits()
        sequence = rig.submit(PROMPTS[0], 1)
        rig.drain()
    torch.testing.assert_close(
        rig.logits[sequence, 0].float().cpu(), logits[0], atol=0.5 if device in GPU_DEVICES else 2e-4, rtol=0
    )


@pytest.mark.parametrize("device", DEVICES)
def test_sequences_pushed_out_to_ram_and_disk_come_back_with_the_same_output(tiny_llama, device):
    folder, theirs = tiny_llama
    prompts = [tiny.prompt(30, seed) for seed in range(3)]
    tuning = Tuning(speculation=False, batch=3)
    with tiny.rig(
        folder, make_device(device), "grd", tuning=tuning, kv_pages=12, kv_ram_pages=1, kv_disk_pages=16
    ) as rig:
        moves, move = [], rig.runner.move
        rig.runner.move = lambda batch: (moves.extend(batch), move(batch))
        outputs = rig.generate(prompts, 60)
        assert rig.engine.scheduler.states.in_use == 0
    assert outputs == [tiny.reference(theirs, prompt, 60)[0] for prompt in prompts]
    routes = {(move.source[0].value, move.target[0].value) for _, move in moves}
    assert routes >= {("device", "ram"), ("ram", "disk"), ("disk", "device")}
