"""Round figures for an 8B model, on a mid-range card and on a few CPU cores."""

from ragserve.placement.budget import Budget
from ragserve.placement.costs import Machine
from ragserve.placement.layout import ModelShape
from ragserve.placement.planner import Planner
from ragserve.profiler.simulation import Exchange
from ragserve.units import GIB, KIB, MIB

MODEL = ModelShape(
    layers=32,
    block_bytes=(416 * MIB,) * 32 + (334 * MIB,) * 3,
    layer_weights=6_980_000_000,
    head_weights=525_000_000,
    table_bytes=1002 * MIB,
    table_is_head=False,
    fixed_bytes=40 * MIB,
    kv_token_bytes=128 * KIB,
    attention_pair_flops=524_288,
    token_scratch_bytes=300 * KIB,
    row_scratch_bytes=750 * KIB,
    context_scratch_bytes=8 * KIB,
    pair_scratch_bytes=24,
    max_context=8192,
)
GPU = Machine(3e9, 20e9, 300e9, 100e9, 40e12, 15e12, 2000, 1e12)
CPU = Machine(3e9, 10e9, 40e9, 10e9, 400e9, 200e9, 2000, 1e12)


def on_gpu(gpu_gib, ram_gib, **parts):
    return Planner(MODEL, GPU, Budget(int(ram_gib * GIB), int(gpu_gib * GIB), GIB, 700 * MIB), **parts)


def on_cpu(ram_gib, **parts):
    return Planner(MODEL, CPU, Budget(int(ram_gib * GIB), None, GIB), **parts)


def invented(prompt_tokens, answer_tokens, rng, retrieve_s=0.0):
    """The answer copies from the prompt, and moves to another place in it after every other token on average."""
    prompt, answer, place = [rng.randrange(50_000) for _ in range(prompt_tokens)], [], 0
    for _ in range(answer_tokens):
        place = (place + 1 if rng.random() < 0.5 else rng.randrange(prompt_tokens)) % prompt_tokens
        answer.append(prompt[place])
    return Exchange(prompt, answer, retrieve_s)
