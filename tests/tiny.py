"""Tiny random models of every family, transformers' own output for them, and an engine to compare with it."""

import copy
import random
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from ragserve.generation.loading import load_engine
from ragserve.generation.scheduling.sequence import Sequence
from ragserve.models.source import ModelSource
from ragserve.placement.budget import Budget
from ragserve.placement.costs import Machine
from ragserve.placement.layout import Placement, Tier, Tuning
from ragserve.placement.planner import Planner
from ragserve.records import Sampling, no_progress
from ragserve.units import GIB
from ragserve.weights.fetching import open_checkpoint

VOCABULARY = 600
# Weights are slow to arrive and cheap to use, as on a GPU, so passes fill up and guesses are made.
MACHINE = Machine(1e6, 1e7, 1e8, 1e9, 1e11, 1e11, 1e4, 1e12)

_SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
_SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_MIXED = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
_ORIGINAL = {"original_max_position_embeddings": 32, "rope_theta": 100.0}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_ORIGINAL}
_LONG = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.1, 1.2, 1.3],
    "long_factor": [2.0, 4.0, 6.0, 8.0],
    **_ORIGINAL,
}
_GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 5, **_MIXED}
_GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.7, "logits_scaling": 2.0}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_DELTA = {"head_dim": 16, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_CONVOLUTIONS = {"layer_types": ["conv", "full_attention", "conv"]}
_GEMMA4 = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 9}
_GEMMA4 |= {"head_dim": 8, "global_head_dim": 16, "final_logit_softcapping": 2.0}
_GEMMA4 |= {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": VOCABULARY}
_TEMPERED = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1000.0, "original_max_position_embeddings": 256}
_TEMPERED |= {"mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.1}
_THREE_AXES = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 14}
_SIGHT = _VISION | {"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 28}
_WITH_VISION = {
    "gemma3": {"vision_config": _SIGHT, "mm_tokens_per_image": 4},
    "mistral3": {"vision_config": _SIGHT, "tie_word_embeddings": False},
    "qwen3_vl": {"vision_config": _VISION | {"depth": 1, "num_heads": 1, "out_hidden_size": 32}},
}
_WITH_VISION["qwen3_vl"]["vision_config"] |= {"num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
MODELS = {
    "llama": ("llama", {"rope_parameters": _LLAMA3}),
    "mistral": ("mistral", {"sliding_window": 9}),
    "mistral3": ("ministral3", {"head_dim": 16, "max_position_embeddings": 1024, "rope_parameters": _TEMPERED}),
    "qwen3_vl": ("qwen3_vl_text", {"head_dim": 16, "rope_parameters": _THREE_AXES}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "tie_word_embeddings": True, **_MIXED}),
    "qwen3": ("qwen3", {"head_dim": 16, "rope_parameters": {"rope_type": "yarn", "factor": 8.0, **_ORIGINAL}}),
    "phi3": ("phi3", {"rope_parameters": _LONG, "original_max_position_embeddings": 32, "sliding_window": 40}),
    "gemma2": ("gemma2", {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0, **_GEMMA}),
    "gemma3_text": ("gemma3_text", _GEMMA),
    "gemma3": ("gemma3_text", _GEMMA),
    "granite": ("granite", _GRANITE),
    "olmo2": ("olmo2", {}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "gpt2": ("gpt2", {"num_key_value_heads": 4, "scale_attn_by_inverse_layer_idx": True}),
    "granitemoe": ("granitemoe", _GRANITE | {"num_local_experts": 6, "num_experts_per_tok": 2}),
    "qwen3_moe": ("qwen3_moe", _EXPERTS | {"mlp_only_layers": [1], "norm_topk_prob": False}),
    "gpt_oss": ("gpt_oss", {"num_local_experts": 6, "num_experts_per_tok": 2, "head_dim": 16, **_MIXED}),
    "qwen3_5": ("qwen3_5_text", _DELTA),
    "qwen3_5_moe": ("qwen3_5_moe_text", _DELTA | _EXPERTS | {"shared_expert_intermediate_size": 48}),
    "gemma4": ("gemma4_text", _GEMMA4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}),
    "gemma4_moe": (
        "gemma4_text",
        _GEMMA4
        | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
    ),
    "lfm2": ("lfm2", _CONVOLUTIONS | {"block_multiple_of": 16, "conv_bias": True}),
    "lfm2_moe": ("lfm2_moe", _CONVOLUTIONS | _EXPERTS | {"num_dense_layers": 1, "routed_scaling_factor": 1.5}),
}


def write_model(folder, name, dtype=torch.float32, shard_size="1GB", **changes):
    """Saves a tiny model, and returns transformers' form of it in float32."""
    family, options = MODELS[name]
    config = AutoConfig.for_model(family, **_SIZES | options | changes)
    torch.manual_seed(0)
    if name in _WITH_VISION:
        whole = AutoConfig.for_model(name, text_config=config.to_dict(), **copy.deepcopy(_WITH_VISION[name]))
        model = AutoModelForImageTextToText.from_config(whole, attn_implementation="eager")
    else:
        model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        learnt = [buffer for key, buffer in model.named_buffers() if key.endswith(("expert_bias", "layer_scalar"))]
        for parameter in [*model.parameters(), *learnt]:  # Enough that attention is sharp, and nothing is trivial.
            parameter.add_(0.2 * torch.randn_like(parameter))
            parameter.copy_(parameter.to(dtype))
    buffers = {key: buffer.clone() for key, buffer in model.named_buffers()}
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    model.float().eval()
    for key, buffer in model.named_buffers():
        buffer.copy_(buffers[key])
    return model


@torch.inference_mode()
def reference(model, prompt, count):
    """transformers' greedy tokens, and the logits behind each, from the whole sequence every time."""
    tokens, logits = list(prompt), []
    for _ in range(count):
        logits.append(model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0, -1])
        tokens.append(int(logits[-1].argmax()))
    return tokens[len(prompt) :], torch.stack(logits)


def prompt(length, seed=0):
    rng = random.Random(seed * 1000 + length)
    return [rng.randrange(3, VOCABULARY) for _ in range(length)]


@dataclass(frozen=True)
class FixedPlanner(Planner):
    fixed: Placement | None = None

    def best(self, workload):
        return self.fixed

    def context_limit(self):
        return min(self.model.max_context, self.fixed.kv_tokens)


def placement(shape, device, pattern, slots=2, **changes):
    """`pattern` gives the blocks' tiers in turn, such as "grd". Where there is no GPU, "g" means RAM."""
    own_memory = device.memory() is not None
    tiers = {"g": Tier.GPU if own_memory else Tier.RAM, "r": Tier.RAM, "d": Tier.DISK}
    blocks = tuple(tiers[pattern[block % len(pattern)]] for block in range(len(shape.block_bytes)))
    fixed = Placement(blocks, "d" not in pattern, slots, slots * own_memory, 32, 32, longest_tokens=256)
    if shape.experts:
        share = shape.experts.count // len(pattern)
        held = {tier: share * sum(tiers[letter] is tier for letter in pattern) for tier in Tier}
        fixed = replace(fixed, gpu_experts=held[Tier.GPU], ram_experts=held[Tier.RAM], expert_slots=slots)
    return replace(shape.with_state(replace(fixed, **changes), 4), **changes)


class Rig:
    """An engine that the test steps by hand. `logits` records every sampled row by sequence and position."""

    def __init__(self, engine, runner):
        self.engine, self.runner, self.logits = engine, runner, {}

    def record_logits(self):
        forward = self.runner.forward

        def recording(chunks):
            logits, sample = forward(chunks)
            places = [(c.sequence, c.sequence.output_tokens + row) for c in chunks for row in range(c.sampled_tokens)]
            self.logits.update(zip(places, logits.clone(), strict=False))  # Read later: a wait here would hide races.
            return logits, sample

        self.runner.forward = recording

    def submit(self, tokens, count, **sampling):
        sequence = Sequence(tokens, Sampling(count, **sampling), lambda token: False)
        self.engine.submit(sequence)
        return sequence

    def drain(self):
        for _ in range(2000):
            if not self.engine.step():
                return
        raise AssertionError("the engine never went idle")

    def generate(self, prompts, count, **sampling):
        sequences = [self.submit(tokens, count, **sampling) for tokens in prompts]
        self.drain()
        assert [sequence.future.result(0) for sequence in sequences] == ["length"] * len(prompts)
        return [sequence.output for sequence in sequences]


@contextmanager
def rig(folder, device, pattern=None, budget=None, tuning=None, quantize=None, draft=None, int8_kv=False, **changes):
    """With a `pattern` the placement is fixed, and otherwise the real planner works within `budget`."""
    source = ModelSource.of(open_checkpoint(str(folder), no_progress), 256, quantize, int8_kv)
    shape = source.shape(device)
    memory = device.memory()
    budget = budget or Budget(GIB, memory and GIB + memory.context_bytes)
    planner = Planner(shape, MACHINE, budget, tuning=tuning or Tuning())
    if pattern:
        planner = FixedPlanner(**vars(planner), fixed=placement(shape, device, pattern, **changes))
    draft_source = draft and ModelSource.of(open_checkpoint(str(draft), no_progress), 256, None)
    engine, runner = load_engine(source, device, planner, no_progress, draft_source)
    try:
        yield Rig(engine, runner)
    finally:
        runner.close()
