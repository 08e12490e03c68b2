"""What becomes of public JSON Schemas, and what a schema costs a token."""

import argparse
import json
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import jsonschema

from benchmarks.rounds import ratio
from benchmarks.saved import save_results
from benchmarks.served import SMALL
from ragserve import RagPipeline, RagserveError, UsageError
from ragserve.generation.local import LocalGenerator
from ragserve.generation.protocol import unheard
from ragserve.placement.layout import Tuning
from ragserve.records import Message, Sampling

MAX_TOKENS, TIMED_TOKENS, ROUNDS = 128, 24, 15
EXAMPLE = [Message("user", "Give a short example in JSON.")]
STORY = [Message("user", "Tell a long story about a lighthouse.")]
TIMED = {
    "strings": {"type": "array", "items": {"type": "string"}, "minItems": 100},
    "a string of bounded length": {"type": "string", "minLength": 400, "maxLength": 500},
}


def outcomes(generator: LocalGenerator, folder: Path) -> dict[str, Any]:
    """`jsonschema` judges each reply. The model is not shown the schema, so only the grammar keeps it right."""
    schemas, ends, replies = {path: json.loads(path.read_bytes()) for path in sorted(folder.glob("*.json"))}, {}, {}
    for path in schemas:
        try:
            replies[path] = generator.submit(EXAMPLE, Sampling(MAX_TOKENS, schema=schemas[path]), unheard)
        except UsageError as error:
            ends[path.name] = f"refused: {error}"
    for path, future in replies.items():
        try:
            if (reply := future.result()).finish_reason == "stop":
                jsonschema.validate(json.loads(reply.text), schemas[path])
            ends[path.name] = "valid" if reply.finish_reason == "stop" else "length"
        except (RagserveError, jsonschema.ValidationError, jsonschema.SchemaError) as error:
            ends[path.name] = f"failed: {str(error)[:300]}"
    return {"counts": Counter(end.partition(":")[0] for end in ends.values()), "ends": ends}


def cost(generator: LocalGenerator, batch: int) -> dict[str, Any]:
    """The time under each schema over that with none: for a token, and for a pass, which forced tokens share."""

    def timed(schema: dict[str, Any] | None) -> dict[str, float]:
        started, passes = time.perf_counter(), generator.status().counters.passes
        futures = [generator.submit(STORY, Sampling(TIMED_TOKENS, schema=schema), unheard) for _ in range(batch)]
        tokens, seconds = sum(future.result().completion_tokens for future in futures), time.perf_counter() - started
        return {"token": seconds / tokens, "pass": seconds / (generator.status().counters.passes - passes)}

    rounds = [[timed(schema) for schema in (None, *TIMED.values())] for _ in range(ROUNDS + 1)][1:]
    return {
        name: {unit: ratio([own[at][unit] / own[0][unit] for own in rounds]) for unit in ("token", "pass")}
        for at, name in enumerate(TIMED, 1)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="Files of schemas. Without it, the cost is timed")
    parser.add_argument("--model", default=SMALL)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as index, RagPipeline(index=index, model=arguments.model) as rag:
        generator = rag.parts.start(create_index=True).generator
        if arguments.folder:
            save_results("schemas", outcomes(generator, arguments.folder))
            return
        generator.restart(replace(generator.engine.adapter.planner, tuning=Tuning(speculation=False)))
        save_results("schema_cost", {"model": arguments.model} | {f"{n} at once": cost(generator, n) for n in (1, 8)})


if __name__ == "__main__":
    main()
