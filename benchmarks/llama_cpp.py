"""The llama.cpp peer: its weights, and its server on loopback, asked the way ragserve is."""

import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import closing, contextmanager
from pathlib import Path

import psutil

from harness.servers import Child, free_port
from ragserve.evaluation.load import Submit
from ragserve.generation.protocol import Completion, Generator
from ragserve.generation.remote import RemoteGenerator
from ragserve.pipeline.prompt import INSTRUCTIONS
from ragserve.records import Answer, Message, Sampling, Timings, Usage, no_progress
from ragserve.threads import relay

SLOTS, THREADS = 8, psutil.cpu_count(logical=False)


def gguf(tree: Path, model: str, form: str) -> Path:
    """The model as F16 or a quantisation, converted by llama.cpp's own tools and kept beside its tree."""
    path = tree.parent / f"{model.rpartition('/')[2]}-{form}.gguf"
    if not path.exists():
        partial = path.with_suffix(".partial")
        if form == "F16":
            from ragserve.weights.fetching import open_checkpoint

            folder = next(iter(open_checkpoint(model, no_progress).tensors(no_progress).values())).file.path.parent
            command = [sys.executable, tree / "convert_hf_to_gguf.py", folder, "--outtype", "f16", "--outfile", partial]
        else:
            command = [tree / "build/bin/llama-quantize", gguf(tree, model, "F16"), partial, form]
        subprocess.run(command, check=True, capture_output=True)
        partial.replace(path)
    return path


@contextmanager
def llama_server(tree: Path, model: str, form: str, slot_tokens: int = 1280) -> Iterator[tuple[Child, Generator]]:
    """A server with continuous batching, and a client of it."""
    port, log = free_port(), tree.parent / "llama-server.log"
    options = ["-np", SLOTS, "-c", SLOTS * slot_tokens, "-t", THREADS, "--port", port]
    command = [tree / "build/bin/llama-server", "-m", gguf(tree, model, form), *map(str, options)]
    with log.open("wb") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            child = Child(process, port, log)
            child.wait_until_healthy()
            with closing(RemoteGenerator.connect(f"{child.url}/v1", None, model, slot_tokens)) as generator:
                yield child, generator
        finally:
            process.kill()


def submitter(generator: Generator, prompts: Mapping[str, list[Message]], max_tokens: int) -> Submit:
    """Warms the generator up, and gives a `submit` that sends it a question's ready-made prompt."""

    def submit(question: str, on_text: Callable[[str], None]) -> Future[Answer]:
        future: Future[Answer] = Future()
        relay(generator.submit(prompts[question], Sampling(max_tokens), on_text), future, _as_answer)
        return future

    generator.submit([Message("system", INSTRUCTIONS), Message("user", "Hello")], Sampling(2), lambda _: None).result()
    return submit


def _as_answer(completion: Completion) -> Answer:
    usage = Usage(0, completion.prompt_tokens, completion.completion_tokens, 0, 0)
    return Answer(completion.text, (), completion.finish_reason, (), usage, Timings(0, 0, 0, 0, 0))
