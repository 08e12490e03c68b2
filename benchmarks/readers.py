"""How the readers' cost grows with their input, and how many PDF pages they read a second.

    python -m benchmarks readers

Times are CPU time, child processes included, from file to passages without embedding. Each run has a new process.
"""

import argparse
import json
import mailbox
import random
import resource
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable
from email.message import EmailMessage
from pathlib import Path

import psutil
from tokenizers import Tokenizer

from harness import samples
from ragserve.documents.passages import read_passages
from ragserve.documents.splitter import Splitter
from ragserve.weights.hub import fetch_helper

WORDS = "the member must return a borrowed instrument before term ends or pay for each week that it stays out".split()  # noqa: SIM905


def prose(generator: random.Random, sentences: int) -> str:
    return " ".join(" ".join(generator.choices(WORDS, k=14)).capitalize() + "." for _ in range(sentences))


def write_pdf(path: Path, pages: int, generator: random.Random) -> None:
    """Two columns of 45 lines and a ruled table on each page, about 4,700 characters, under a running header."""

    def page(number: int) -> bytes:
        content = samples.pdf_at(50, 765, "Rules of the society") + samples.pdf_at(300, 25, str(number))
        for x in (50, 320):
            content += samples.pdf_at(x, 735, *textwrap.wrap(prose(generator, 40), 54)[:45], size=9)
        for x in range(50, 450, 100):
            for y in range(70, 180, 18):
                content += samples.pdf_at(x + 4, y + 5, str(generator.randrange(9999))) + b"%d %d 100 18 re S" % (x, y)
        return content

    samples.pdf(path, [page(number) for number in range(1, pages + 1)])


def write_docx(path: Path, paragraphs: int, generator: random.Random) -> None:
    samples.docx(path, "".join(samples.word_paragraph(prose(generator, 4)) for _ in range(paragraphs)))


def write_xlsx(path: Path, rows: int, generator: random.Random) -> None:
    def row(number: int) -> str:
        numbers = "".join(f'<c s="0"><v>{generator.random() * 1e4}</v></c>' for _ in range(4))
        return f'<row><c t="s"><v>{number}</v></c>{numbers}</row>'

    header = samples.sheet_rows([["Item", "Spring", "Summer", "Autumn", "Winter"]])
    strings = "".join(f"<si><t>{generator.choice(WORDS)} {number}</t></si>" for number in range(rows))
    samples.xlsx(path, {"Sales": header + "".join(map(row, range(rows)))}, strings, '<xf numFmtId="4"/>')


def write_mbox(path: Path, messages: int, generator: random.Random) -> None:
    box = mailbox.mbox(path)
    for number in range(messages):
        message = EmailMessage()
        message["From"], message["Subject"] = "office@example.org", f"Loan {number}"
        message.set_content(prose(generator, 12))
        if number % 5 == 0:
            message.add_attachment(prose(generator, 12), filename="note.txt")
        box.add(message)
    box.close()


CASES: dict[str, tuple[Callable[[Path, int, random.Random], None], int, str]] = {
    "pdf": (write_pdf, 40, "pages"),
    "docx": (write_docx, 1500, "paragraphs"),
    "xlsx": (write_xlsx, 2500, "rows"),
    "mbox": (write_mbox, 400, "messages"),
}


def cpu_s() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def measure(path: Path, tokenizer: Path) -> dict[str, float]:
    """Memory is sampled as passages come: how much this process has grown, plus all that its children hold."""
    splitter, process = Splitter(Tokenizer.from_file(str(tokenizer)), 256), psutil.Process()
    start_bytes, start_s, peak_bytes, last_page = process.memory_info().rss, cpu_s(), 0, 0
    for count, passage in enumerate(read_passages(path, splitter, print)):
        last_page = passage.page or 0
        if count % 50 == 0:
            held_bytes = sum(one.memory_info().rss for one in (process, *process.children()))
            peak_bytes = max(peak_bytes, held_bytes - start_bytes)
    return {"cpu_s": cpu_s() - start_s, "mib": peak_bytes / 2**20, "pages": last_page}


def run(path: Path, tokenizer: Path) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.readers", "--measure", str(path), str(tokenizer)]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pdfs", nargs="*", type=Path, help="PDFs of your own, to report pages a second for")
    parser.add_argument("--measure", nargs=2, type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(measure(*arguments.measure)))
        return
    tokenizer = fetch_helper("sentence-transformers/all-MiniLM-L6-v2") / "tokenizer.json"
    print(
        "| Type | Input | CPU time | Ten times the input | Ratio | A second of CPU | Added memory |\n"
        + "|---" * 7
        + "|"
    )
    with tempfile.TemporaryDirectory() as folder:
        for suffix, (write, count, unit) in CASES.items():
            paths = [Path(folder, f"{name}.{suffix}") for name in ("small", "large")]
            for path, size in zip(paths, (count, 10 * count), strict=True):
                write(path, size, random.Random(0))
            small, large = (run(path, tokenizer) for path in paths)
            print(
                f"| {suffix.upper()} | {count:,} {unit} | {small['cpu_s']:.2f} s | {large['cpu_s']:.2f} s "
                f"| {large['cpu_s'] / small['cpu_s']:.1f} | {10 * count / large['cpu_s']:,.0f} {unit} "
                f"| {small['mib']:.0f} and {large['mib']:.0f} MiB |"
            )
    for path in arguments.pdfs:
        result = run(path, tokenizer)
        print(f"{path.name}: {result['pages'] / result['cpu_s']:.0f} pages a second of CPU time")


if __name__ == "__main__":
    main()
