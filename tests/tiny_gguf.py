"""Tiny Llama models as GGUF files, written by the `gguf` package."""

import gguf
import numpy as np
import torch
from tokenizers.pre_tokenizers import ByteLevel

from ragserve.kernels.trials import random_matrix
from ragserve.weights import formats
from tests import tiny

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "<|im_start|>assistant\n"
)
MARKERS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
TOKENS = [*MARKERS, *sorted(ByteLevel.alphabet()), "Ġt", "he", "Ġthe", "12"]
MERGES = ["Ġ t", "h e", "Ġt he", "1 2"]
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}


def plain_llama(folder, **sizes):
    return tiny.write_model(folder, "llama", rope_parameters={"rope_type": "default", "rope_theta": 100.0}, **sizes)


def write_gguf(path, model, types=(), metadata=None, architecture="llama", extra=(), **options):
    """Matrices take `types` in turn, as random blocks, and `model` is given the values that those stand for."""
    config, writer = model.config, gguf.GGUFWriter(path, architecture, **options)
    sizes = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": 100.0,
    }
    unused = [f"[PAD{number}]" for number in range(len(TOKENS), config.vocab_size)]
    kinds = [3] * len(MARKERS) + [1] * (len(TOKENS) - len(MARKERS)) + [5] * len(unused)
    vocabulary = {"model": "gpt2", "pre": "smollm", "tokens": TOKENS + unused, "merges": MERGES, "token_type": kinds}
    vocabulary |= {"bos_token_id": 0, "eos_token_id": 1, "add_bos_token": True}
    values = {f"{architecture}.{key}": value for key, value in sizes.items()} | {"tokenizer.chat_template": TEMPLATE}
    values |= {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()} | (metadata or {})
    for key, value in values.items():
        if value is not None:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)

    names, matrices = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers), 0
    for name, parameter in model.named_parameters():
        order = np.arange(len(parameter))
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, so it stores each head interleaved.
            order = order.reshape(-1, 2, config.head_dim // 2).swapaxes(1, 2).flatten()
        data, kind = parameter.detach().numpy()[order], None
        if types and parameter.dim() == 2:
            kind, matrices = gguf.GGMLQuantizationType[types[matrices % len(types)]], matrices + 1
            data = _random_blocks(kind, data, matrices)
            parameter.data[order] = torch.tensor(gguf.dequantize(data, kind))
        writer.add_tensor(names.get_name(name, (".weight",)), data, raw_dtype=kind)
    for name in extra:
        writer.add_tensor(name, np.ones(4, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _random_blocks(kind, values, seed):
    """Scaled so that activations stay near 1. A type without a layout here is quantised by the package."""
    format = getattr(formats, kind.name, None)
    if format is None:
        return gguf.quantize(values / 8, kind)
    spread = random_matrix(format, *values.shape, seed, 1.0).dense(torch.float32).std()
    return random_matrix(format, *values.shape, seed, float(0.06 / spread)).data.view(len(values), -1).numpy()
