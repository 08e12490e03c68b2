"""The peer that a transformers user would reach for: accelerate's offload."""

import time
from typing import Any

import torch
from accelerate import dispatch_model, infer_auto_device_map
from transformers import AutoConfig, AutoModelForCausalLM


def random_offloaded_model(values: dict[str, Any], max_memory: dict[int | str, int]) -> Any:
    """Each weight starts at its own place in one buffer, so little RAM is needed and accelerate takes none as tied."""
    config = AutoConfig.for_model(**values)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    parameters = dict(model.named_parameters())
    size = max(parameter.numel() for parameter in parameters.values()) + 64 * len(parameters)
    noise = torch.randn(2**16 + 1).mul_(0.02).bfloat16().repeat(size // 2**16 + 1)
    views = {name: noise[64 * at :][: p.numel()].view(p.shape) for at, (name, p) in enumerate(parameters.items())}
    model.load_state_dict(views, strict=False, assign=True)
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    model.eval().requires_grad_(False)
    device_map = infer_auto_device_map(model, max_memory, no_split_module_classes=list(model._no_split_modules))
    return dispatch_model(model, device_map, force_hooks=True)


@torch.inference_mode()
def answer_steps_s(model: Any, device: torch.device, prompt_tokens: int) -> tuple[float, float]:
    """The least of two timings of a prompt, and of a greedy step after it."""

    def step(tokens: torch.Tensor, **cache: Any) -> tuple[float, dict[str, Any]]:
        started = time.perf_counter()
        output = model(tokens.to(device), use_cache=True, logits_to_keep=1, **cache)
        output.logits.argmax(-1).cpu()
        # transformers has renamed the cache between releases.
        return time.perf_counter() - started, {name: output[name] for name in output if name != "logits"}

    prompts = [step(torch.randint(1000, (1, prompt_tokens))) for _ in range(2)]
    return min(seconds for seconds, _ in prompts), min(step(torch.tensor([[100]]), **cache)[0] for _, cache in prompts)
