"""A whole `ragserve ingest`, start-up included, beside the time that other libraries take only to embed its passages.

Each turn is a fresh process. A peer's clock starts once its model is loaded and has run. Peers get the passages sorted
by length, in batches of the size that suits them best. Each run adds one round to the saved results.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks.rounds import in_new_process, ratio
from benchmarks.saved import load_results, save_results
from ragserve.config import DEFAULT_EMBEDDER
from ragserve.records import no_progress
from ragserve.weights.hub import fetch_helper

_COMPARED = 32


def ingest_s(lines: list[str], model: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        (corpus := Path(folder, "corpus.jsonl")).write_text("".join(lines), encoding="utf-8")
        options = ["--index", f"{folder}/index", "--embedder", model]
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "ragserve", "ingest", corpus, *options], check=True, capture_output=True)
        return time.perf_counter() - started


def by_ragserve(texts: list[str], model: str) -> np.ndarray:
    from ragserve.index.embedder import load_embedder

    return load_embedder(model, no_progress).embed_passages(texts)


def by_sentence_transformers(texts: list[str], model: str, batch: int) -> tuple[float, np.ndarray]:
    from sentence_transformers import SentenceTransformer

    peer = SentenceTransformer(str(fetch_helper(model, modular=True)), device="cpu")
    peer.encode_document(texts[:batch])
    started = time.perf_counter()
    vectors = peer.encode_document(texts, batch_size=batch, normalize_embeddings=True)
    return time.perf_counter() - started, vectors


def by_onnx_runtime(texts: list[str], model: str, batch: int, file: Path) -> tuple[float, np.ndarray]:
    """As fastembed does: `tokenizers` pads a batch, one session runs it with every optimisation, and numpy pools."""
    import onnxruntime
    from tokenizers import Tokenizer

    folder = fetch_helper(model, modular=True)
    tokenizer, session = Tokenizer.from_file(str(folder / "tokenizer.json")), onnxruntime.InferenceSession(file)
    tokenizer.enable_padding()
    tokenizer.enable_truncation(512)
    is_mean = json.loads((folder / "1_Pooling/config.json").read_bytes())["pooling_mode_mean_tokens"]

    def embed(rows: np.ndarray) -> np.ndarray:
        encoded = tokenizer.encode_batch([texts[row] for row in rows])
        ids, mask = np.array([own.ids for own in encoded]), np.array([own.attention_mask for own in encoded])
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
        hidden = session.run(None, {own.name: inputs[own.name] for own in session.get_inputs()})[0]
        pooled = (hidden * mask[..., None]).sum(1) if is_mean else hidden[:, 0]
        return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)

    order = np.argsort([-len(text) for text in texts])
    embed(order[:batch])
    started = time.perf_counter()
    vectors = np.concatenate([embed(order[at : at + batch]) for at in range(0, len(texts), batch)])
    return time.perf_counter() - started, vectors[order.argsort()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a corpus.jsonl in BEIR's layout")
    parser.add_argument("--onnx", type=Path, help="the same model for ONNX Runtime, with 8-bit weights")
    parser.add_argument("--embedder", default=DEFAULT_EMBEDDER)
    parser.add_argument("--passages", type=int, default=1500)
    parser.add_argument("--batches", type=int, nargs=2, default=(16, 2), help="of each peer")
    arguments = parser.parse_args()
    with arguments.corpus.open(encoding="utf-8") as file:
        lines = list(islice(file, arguments.passages))
    texts, model = [f"{row['title']}\n{row['text']}" for row in map(json.loads, lines)], arguments.embedder

    ours = in_new_process(by_ragserve, texts[:_COMPARED], model)  # It also compiles the kernels, which is done once.
    seconds = {"ragserve": ingest_s(lines, model)}
    seconds["sentence-transformers"], exact = in_new_process(
        by_sentence_transformers, texts, model, arguments.batches[0]
    )
    vectors = {"ragserve": ours}
    if file := arguments.onnx:
        timed = in_new_process(by_onnx_runtime, texts, model, arguments.batches[1], file)
        seconds["onnxruntime"], vectors["onnxruntime"] = timed

    setting = {"embedder": model, "passages": len(texts), "batches": list(arguments.batches)}
    results = load_results("ingest_speed")
    if results.get("setting") != setting:
        results = {"setting": setting, "seconds": [], "times_quicker": {}, "least_cosine": {}}
    results["seconds"].append(seconds)
    for peer in [*seconds][1:]:
        results["times_quicker"][peer] = ratio(
            [own[peer] / own["ragserve"] for own in results["seconds"] if peer in own]
        )
    for name, own in vectors.items():
        results["least_cosine"][name] = float((own[:_COMPARED] * exact[:_COMPARED]).sum(1).min())
    save_results("ingest_speed", results)
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
