"""The sets of questions, each split into a part to tune on and a part to report, and their indexes."""

import argparse
import json
from collections import Counter
from pathlib import Path
from typing import Any

from ragserve import Answer, RagPipeline
from ragserve.evaluation.questions import Question, read_questions

FIRM = Path(__file__).parent / "firm"
OUTSIDE = ("manuals", "contracts", "conversations", "filings", "tables")
Asked = list[tuple[Question, dict[str, Any]]]
"""Each question with its line of the file."""


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of data sets")
    parser.add_argument("--indexes", type=Path, required=True, help="where an index of each data set is kept")
    return parser


def opened(name: str, data: Path, indexes: Path, **settings: Any) -> RagPipeline:
    """A pipeline over the set's documents, which are ingested the first time."""
    is_new = not (indexes / name).exists()
    rag = RagPipeline(index=indexes / name, **settings)
    if is_new:
        rag.ingest(FIRM / "drive" if name == "firm" else data / name / ("docs" if name in OUTSIDE else "corpus.jsonl"))
    return rag


def asked(name: str, data: Path, reported: bool = True, answerable: bool = True) -> Asked:
    folder = FIRM if name == "firm" else data / name
    path = folder / ("questions.jsonl" if name in ("firm", *OUTSIDE) else "queries.jsonl")
    pairs = list(zip(read_questions(path), map(json.loads, path.read_text().splitlines()), strict=True))
    if not answerable:
        return [(question, line) for question, line in pairs if line.get("unanswerable")][reported::2]
    if name == "nq-open":
        return pairs[:300] if reported else pairs[500:700]
    if name.startswith("xquad"):  # It is in order of article, so it is sampled throughout.
        return pairs[1::6] if reported else pairs[::30]
    if name not in OUTSIDE:
        return pairs[reported::2]
    # No file is asked about in both halves. The most asked goes first, and each joins the smaller half.
    pairs = [(question, line) for question, line in pairs if question.facts]
    counts, sizes, halves = Counter(line["source"] for _, line in pairs), [0, 0], {}
    for source in sorted(counts, key=lambda source: (-counts[source], source)):
        halves[source] = sizes[1] < sizes[0]
        sizes[halves[source]] += counts[source]
    return [(question, line) for question, line in pairs if halves[line["source"]] == reported]


def scored_part(answer: Answer) -> str:
    """Of a computed answer, the first line. The rest says how, and has numbers of its own."""
    return answer.text.partition("\n")[0] if answer.explanation.kind == "computed" else answer.text
