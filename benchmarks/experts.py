"""Experts that do not fit in RAM: a real model with a third of them held, and a race on a large random one.

The large model has Qwen3-30B-A3B's layers, 18 of them, in Q4_K_M's types. Its embeddings outweigh what its layers add,
so that tokens choose experts evenly, which is the worst case for a cache.
"""

import json
import os
import subprocess
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any
from urllib.request import urlopen

from benchmarks.llama_cpp import THREADS, gguf
from benchmarks.rounds import in_new_process, ratio
from benchmarks.saved import load_results, save_results
from benchmarks.served import EXPERTS, parser_for, peak_rss_bytes, prepare, serving
from ragserve.evaluation.load import bench

AT_ONCE, PROMPT_TOKENS, OUTPUT_TOKENS, ROUNDS, QUESTIONS = 8, 512, 16, 3, 16
LAYERS, HIDDEN, HEADS, KV_HEADS, HEAD_SIZE, COUNT, USED, SIZE = 18, 2048, 32, 4, 128, 128, 8, 768
Row = dict[str, Any]


def write_large(path: Path, vocabulary_from: Path) -> None:
    import numpy as np
    from gguf import GGMLQuantizationType, GGUFValueType, GGUFWriter

    from ragserve.kernels.trials import random_matrix
    from ragserve.weights.formats import Q4_K, Q6_K, Format
    from ragserve.weights.headers import read_gguf

    writer = GGUFWriter(path.with_suffix(".partial"), "qwen3moe", use_temp_file=True)
    sizes = {"block_count": LAYERS, "context_length": 8192, "embedding_length": HIDDEN, "feed_forward_length": 6144}
    sizes |= {"attention.head_count": HEADS, "attention.head_count_kv": KV_HEADS, "attention.key_length": HEAD_SIZE}
    sizes |= {"attention.value_length": HEAD_SIZE, "expert_count": COUNT, "expert_used_count": USED}
    for key, value in (sizes | {"expert_feed_forward_length": SIZE}).items():
        writer.add_uint32(f"qwen3moe.{key}", value)
    writer.add_layer_norm_rms_eps(1e-6)
    vocabulary = {k: v for k, v in read_gguf(vocabulary_from).metadata.items() if k.startswith("tokenizer.")}
    for key, value in vocabulary.items():
        writer.add_key_value(key, value, GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value))
    rng, tokens = np.random.default_rng(0), len(vocabulary["tokenizer.ggml.tokens"])

    def add(name: str, format: Format, *shape: int, scale: float = 3e-6) -> None:
        data = random_matrix(format, int(np.prod(shape[:-1])), shape[-1], int(rng.integers(2**31)), scale).data
        writer.add_tensor(
            f"{name}.weight", data.view(*shape[:-1], -1).numpy(), raw_dtype=GGMLQuantizationType[format.name]
        )

    add("token_embd", Q6_K, tokens, HIDDEN, scale=1e-3)
    add("output", Q6_K, tokens, HIDDEN)
    writer.add_tensor("output_norm.weight", np.ones(HIDDEN, np.float32))
    for layer in range(LAYERS):
        key, wider = f"blk.{layer}", Q6_K if layer % 2 else Q4_K
        for part, size in {"attn": HIDDEN, "ffn": HIDDEN, "attn_q": HEAD_SIZE, "attn_k": HEAD_SIZE}.items():
            writer.add_tensor(f"{key}.{part}_norm.weight", np.ones(size, np.float32))
        writer.add_tensor(f"{key}.ffn_gate_inp.weight", 0.02 * rng.standard_normal((COUNT, HIDDEN), np.float32))
        add(f"{key}.attn_q", Q4_K, HEADS * HEAD_SIZE, HIDDEN)
        add(f"{key}.attn_k", Q4_K, KV_HEADS * HEAD_SIZE, HIDDEN)
        add(f"{key}.attn_v", wider, KV_HEADS * HEAD_SIZE, HIDDEN)
        add(f"{key}.attn_output", Q4_K, HIDDEN, HEADS * HEAD_SIZE)
        add(f"{key}.ffn_gate_exps", Q4_K, COUNT, SIZE, HIDDEN)
        add(f"{key}.ffn_up_exps", Q4_K, COUNT, SIZE, HIDDEN)
        add(f"{key}.ffn_down_exps", wider, COUNT, HIDDEN, SIZE)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    path.with_suffix(".partial").replace(path)


def ours(model: Path, ram_bytes: int) -> Row:
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")  # As a pipeline sets it, before torch is imported.
    from benchmarks.passes import bare_engine, submit_random
    from ragserve.placement.layout import Tuning

    engine = bare_engine(model, Tuning(speculation=False), ram_bytes)
    started = time.perf_counter()
    submit_random(engine, AT_ONCE, PROMPT_TOKENS, OUTPUT_TOKENS)
    while engine.step():
        pass
    row = {"seconds": time.perf_counter() - started, "peak_rss_bytes": peak_rss_bytes("self")}
    return row | {"experts": engine.adapter.plan.experts, "counters": asdict(engine.counters)}


def theirs(tree: Path, model: Path) -> Row:
    sizes = ["-c", AT_ONCE * 640, "-npp", PROMPT_TOKENS, "-ntg", OUTPUT_TOKENS - 1, "-npl", AT_ONCE, "-t", THREADS]
    command = [tree / "build/bin/llama-batched-bench", "-m", model, *sizes, "--output-format", "jsonl"]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        rows = [json.loads(line) for line in process.stdout or () if line.startswith(b"{")]
        return {"seconds": rows[0]["t"], "peak_rss_bytes": 1024 * os.wait4(process.pid, 0)[2].ru_maxrss}


def large(tree: Path) -> Row:
    """llama.cpp holds a repacked copy beside the file's pages, so ragserve gets half of the file if that is less."""
    model, rounds = tree.parent / "random-experts-Q4_K_M.gguf", []
    if not model.exists():
        in_new_process(write_large, model, gguf(tree, EXPERTS, "Q4_K_M"))
    for _ in range(ROUNDS):
        peer = theirs(tree, model)
        own = in_new_process(ours, model, min(peer["peak_rss_bytes"], model.stat().st_size) // 2)
        rounds.append({"llama.cpp": peer, "ragserve": own})
        print(rounds[-1], flush=True)
    ratios = {key: ratio([one["llama.cpp"][key] / one["ragserve"][key] for one in rounds]) for key in peer}
    return {"file_bytes": model.stat().st_size, "ratios": ratios, "rounds": rounds}


def third(dataset: Path, tree: Path) -> Row:
    """The same questions, one at a time, with every expert in RAM and with about a third."""
    (index, questions), model = prepare(dataset), str(gguf(tree, EXPERTS, "Q4_K_M"))

    def served(ram: int | str) -> Row:
        with serving(index, questions[-1], model=model, ram=ram, max_tokens=40, max_context=2048) as child:
            outcomes = [bench(child.url, [question], [0.0]).outcomes[0] for question in questions[:QUESTIONS]]
            with urlopen(f"{child.url}/status") as response:
                status = json.load(response)
            row = {"texts": [outcome.answer.text for outcome in outcomes]}
            return (
                row | {key: status[key] for key in ("plan", "counters")} | {"peak": peak_rss_bytes(child.process.pid)}
            )

    whole = served("4GiB")
    held = whole["plan"]["ram_bytes"]
    part = served(
        held["runtime_and_helper_models"] + held["layers"] + held["output_head"] + held["experts"] // 3 + 2**27
    )
    return {
        "same_text": part.pop("texts") == whole.pop("texts"),
        "ram_bytes": part["plan"]["ram_budget_bytes"],
        "peak_rss_bytes": part["peak"],
        "experts": part["plan"]["experts"],
        "counters": part["counters"],
    }


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("llama_cpp", type=Path, help="llama.cpp's source tree, built in its build folder")
    parser.add_argument("--parts", nargs="+", default=["third", "large"])
    arguments = parser.parse_args()
    for part in arguments.parts:
        result = third(arguments.dataset, arguments.llama_cpp) if part == "third" else large(arguments.llama_cpp)
        save_results("experts", load_results("experts") | {part: result})
        print(part, result, flush=True)


if __name__ == "__main__":
    main()
