"""Tokens a second on one GGUF file: a long prompt against ik_llama.cpp, and decoding against llama.cpp.

The systems take turns, and each ratio is the median of the rounds'. Speculation is off, and ragserve's times are those
of whole engine steps, with scheduling and sampling.
"""

import argparse
import json
import os
import subprocess
import time
import timeit
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.llama_cpp import THREADS, gguf
from benchmarks.rounds import in_new_process, ratio
from benchmarks.saved import load_results, save_results
from benchmarks.served import LARGE
from ragserve.units import GIB, MIB

PROMPT_TOKENS, CONTEXT_TOKENS, DECODED_TOKENS, ROUNDS = 512, 256, 32, 3


def ours(model: Path, kernels: str) -> dict[str, float]:
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")  # As a pipeline sets it, before torch is imported.
    from benchmarks.passes import bare_engine, submit_random
    from ragserve.placement.layout import Tuning

    engine = bare_engine(model, Tuning(speculation=False, batch=8), kernels=kernels)

    def seconds(count: int, prompt_tokens: int, steps: int) -> tuple[float, float]:
        """To compute the prompts, and then to take so many steps."""
        started, sequences = time.perf_counter(), submit_random(engine, count, prompt_tokens, 256)
        while not all(sequence.output_tokens for sequence in sequences):
            engine.step()
        prefilled = time.perf_counter()
        for _ in range(steps):
            engine.step()
        ended = time.perf_counter()
        for sequence in sequences:
            sequence.future.cancel()
        return prefilled - started, ended - prefilled

    seconds(1, PROMPT_TOKENS, 3)  # The peers warm up likewise.
    rates = {"prompt": 2 * PROMPT_TOKENS / sum(seconds(1, PROMPT_TOKENS, 0)[0] for _ in range(2))}
    rates["decode"] = DECODED_TOKENS / seconds(1, CONTEXT_TOKENS, DECODED_TOKENS)[1]
    shape, context = engine.adapter.planner.model, CONTEXT_TOKENS + DECODED_TOKENS / 2
    routed_bytes = shape.experts.used * shape.experts.rank_bytes if shape.experts else 0
    token_bytes = sum(shape.block_bytes) + routed_bytes + context * shape.kv_token_bytes
    return rates | {"share_of_bandwidth": rates["decode"] * token_bytes / memory_bytes_per_s()}


def memory_bytes_per_s() -> float:
    """How fast all the cores read a GiB that they do nothing with: the median, by the best of three ways."""
    from ragserve.kernels.cpu.instructions import instruction_set
    from ragserve.kernels.cpu.ir import I32, Code, Variable
    from ragserve.kernels.cpu.jit import compiled
    from ragserve.memory.buffers import map_pages

    def read(code: Code, instructions: object, streams: int) -> None:
        [start], total, stream_bytes = code.integers(1), Variable(code.constant(0, I32, 16)), GIB // streams - 4160
        with code.shares(code.constant(stream_bytes), 4 * MIB, 64) as at:
            total.value = sum((code.load(start + at + n * stream_bytes, I32, 16) for n in range(streams)), total.value)
        code.store(start, total.value)

    (memory := map_pages(GIB)).fill(1)
    kernels = [partial(compiled(read, instruction_set("auto"), n), True, memory.ctypes.data) for n in (1, 4, 8)]
    return GIB / min(median(timeit.repeat(kernel, number=1, repeat=7)) for kernel in kernels)


def _output(*command: object) -> str:
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stdout


def prompt_rate(tree: Path, model: Path, *options: object) -> float:
    sizes = ["-t", THREADS, "-p", PROMPT_TOKENS, "-n", 0, "-r", 2]
    output = _output(tree / "build/bin/llama-bench", "-m", model, *sizes, "-fa", 1, "-o", "json", *options)
    return json.loads(output[output.index("[\n") :])[0]["avg_ts"]


def decode_rate(tree: Path, model: Path, flash: str) -> float:
    sizes = ["-t", THREADS, "-c", 4096, "-npp", CONTEXT_TOKENS, "-ntg", DECODED_TOKENS, "-npl", 1, "-fa", flash]
    output = _output(tree / "build/bin/llama-batched-bench", "-m", model, *sizes, "--output-format", "jsonl")
    return next(json.loads(line)["speed_tg"] for line in output.splitlines() if line.startswith("{"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="llama.cpp's source tree, built in its build folder")
    parser.add_argument("ik_llama_cpp", type=Path, help="The same for ik_llama.cpp")
    parser.add_argument("--kernels", default="auto")
    parser.add_argument("--model", default=LARGE)
    arguments = parser.parse_args()
    model, rounds = gguf(arguments.llama_cpp, arguments.model, "Q4_K_M"), []
    for _ in range(ROUNDS):
        fastest = max(prompt_rate(arguments.ik_llama_cpp, model, "-rtr", repack) for repack in (0, 1))
        own = in_new_process(ours, model, arguments.kernels)
        decode = max(decode_rate(arguments.llama_cpp, model, flash) for flash in ("on", "off"))
        rounds.append({"ragserve": own, "peer": {"prompt": fastest, "decode": decode}})
        print(rounds[-1], flush=True)
    ratios = {key: ratio([one["ragserve"][key] / one["peer"][key] for one in rounds]) for key in rounds[0]["peer"]}
    save_results(
        "rates",
        load_results("rates") | {arguments.model: {"kernels": arguments.kernels, "rounds": rounds, "ratios": ratios}},
    )
    print(ratios)


if __name__ == "__main__":
    main()
