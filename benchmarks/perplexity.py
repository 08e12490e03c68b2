"""Perplexity here and in llama.cpp, on the same file and text, and what `quantize` costs.

As in llama-perplexity, the text is cut into windows and the second half of each is scored. A run can be resumed.
"""

import json
import math
import re
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.llama_cpp import gguf
from benchmarks.saved import load_results, save_results
from benchmarks.served import LARGE, parser_for
from ragserve.device.cpu import CpuDevice
from ragserve.generation.running.runner import DeviceRunner
from ragserve.generation.scheduling.sequence import Chunk, Guess, Sequence
from ragserve.models.source import ModelSource, chat_format
from ragserve.placement.layout import Placement, Tier, pages_for
from ragserve.records import Quantization, Sampling, no_progress
from ragserve.weights.fetching import open_checkpoint

WINDOW, WINDOWS = 512, 10


def ours(model: str, text: str, form: Quantization | None = None, int8_kv: bool = False) -> float:
    device, source = CpuDevice(), ModelSource.of(open_checkpoint(model, no_progress), WINDOW, form, int8_kv)
    tokens, weights = chat_format(source.checkpoint).backend.encode(text).ids, source.load(no_progress)
    runner, losses, half = DeviceRunner(device, weights), [], WINDOW // 2 + 1
    placement = Placement((Tier.RAM,) * len(weights.blocks), True, 0, 0, WINDOW, pages_for(WINDOW))
    runner.apply(replace(placement, ram_experts=max(map(len, weights.experts.values()), default=0)), no_progress)
    for start in range(0, WINDOWS * WINDOW, WINDOW):
        window = tokens[start : start + WINDOW]
        sequence = Sequence(window[:half], Sampling(), lambda _: False)
        sequence.pages = list(range(pages_for(WINDOW)))
        with device.computing():  # Guessed tokens are the ones that get logits.
            logits, _ = runner.forward([Chunk(sequence, half, [Guess(token, 1) for token in window[half:-1]])])
            losses.append(float(torch.nn.functional.cross_entropy(logits, torch.tensor(window[half:]))))
    runner.close()
    return math.exp(sum(losses) / len(losses))


def theirs(tree: Path, model: str, text: str, form: str) -> float:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        options = ["-f", file.name, "-c", WINDOW, "--chunks", WINDOWS, "-t", torch.get_num_threads()]
        command = [tree / "build/bin/llama-perplexity", "-m", gguf(tree, model, form), *map(str, options)]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
    return float(re.findall(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)[0])


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("llama_cpp", type=Path, help="llama.cpp's source tree, built in its build folder")
    parser.add_argument("--model", default=LARGE)
    parser.add_argument("--forms", nargs="+", default=["Q4_K_M"], help="GGUF's names, or int8 or int4")
    arguments = parser.parse_args()
    lines = (arguments.dataset / "corpus.jsonl").read_text(encoding="utf-8").splitlines()
    text, model = "\n\n".join(json.loads(line)["text"] for line in lines[-200:]), arguments.model
    results = load_results("perplexity")
    rows = results.setdefault(model, {})
    for form in (form for form in arguments.forms if form not in rows):
        if form in ("int8", "int4"):
            rows[form] = {"ragserve": ours(model, text, form)}
        else:
            path = str(gguf(arguments.llama_cpp, model, form))
            rows[form] = {"ragserve": ours(path, text), "ragserve, 8-bit KV": ours(path, text, int8_kv=True)}
            rows[form]["llama.cpp"] = theirs(arguments.llama_cpp, model, text, form)
        save_results("perplexity", results)
        print(form, rows[form], flush=True)


if __name__ == "__main__":
    main()
