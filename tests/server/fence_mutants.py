"""Takes the scope away from each read in turn, and fails unless the property test of keys notices every time.

python -m tests.server.fence_mutants
"""

import importlib
import inspect
import pkgutil
import random
import re
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType
from unittest.mock import patch

from ragserve.records import EVERYTHING
from ragserve.retrieval.fence import Fence, Postings
from tests.server.test_fences import ROUNDS, SEEDS, Trial, make_trials

MUTATIONS = {
    r"(?:self\._?)?fence(?=\.(?:narrowed|read)\b)": r"unfenced(\g<0>)",
    r"(?<=\(db, )(?:fence|self)\.passages": "None",
    r"self\._postings(?=\.(?:holders|count|bm25))": "Postings(self._db)",
    r"(?<=\.view\()(?:request\.|self\.)?scope": "EVERYTHING",
    r"(?<=scope=)scope|(?:service\.|self\.)?caller\.scope": "EVERYTHING",
}
HARMLESS = {
    r"Lookups\.with_matches": "it marks the sentences of sources that a fenced read has found",
    r"_score_rare.*holders": "it only adds to the scores of passages that a fenced read has found",
    r"search: request = ": "the lookup that it is given to has the scope, and decides",
    r"_listing": "it only finds the tag of the last list, and the list itself is fenced",
    r"feedback": "it only shapes a line of the log, which no key reads",
    r"Lookups\.at_once|RagPipeline\.extract:|as_http_error": "no random request gets there; it has a test of its own",
}


@dataclass(frozen=True)
class Mutant:
    function: FunctionType
    source: str
    line: str

    @contextmanager
    def applied(self) -> Iterator[None]:
        made: dict[str, FunctionType] = {}
        exec(f"from __future__ import annotations\n{self.source}", self.function.__globals__, made)
        names = {"EVERYTHING": EVERYTHING, "Postings": Postings, "unfenced": unfenced}
        code, self.function.__code__ = self.function.__code__, inspect.unwrap(made[self.function.__name__]).__code__
        try:
            with patch.dict(self.function.__globals__, names):
                yield
        finally:
            self.function.__code__ = code


def unfenced(fence: Fence) -> Fence:
    opened = copy(fence)
    opened._inside = ("source IS NOT NULL", ())
    return opened


def functions() -> Iterator[FunctionType]:
    for package in (importlib.import_module(f"ragserve.{name}") for name in ("retrieval", "pipeline", "server")):
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            module = importlib.import_module(found.name)
            for owner in (module, *(each for each in vars(module).values() if inspect.isclass(each))):
                own = map(inspect.unwrap, filter(inspect.isfunction, vars(owner).values()))
                yield from (each for each in own if each.__code__.co_filename == module.__file__)


def mutants() -> Iterator[Mutant]:
    for function in functions():
        source = textwrap.dedent(inspect.getsource(function))
        for pattern, replacement in MUTATIONS.items():
            for found in re.finditer(pattern, source, re.MULTILINE):
                mutated = source[: found.start()] + found.expand(replacement) + source[found.end() :]
                yield Mutant(function, mutated, mutated.split("\n")[source.count("\n", 0, found.start())].strip())


def failure(trials: list[tuple[int, Trial]]) -> str | None:
    """What the property test fails on. A crash is no finding, so it ends the run."""
    for seed, trial in trials:
        for client in (trial.whole, trial.bare):
            client.pipeline.parts.knowledge()._prepared.clear()
        try:
            trial.check(random.Random(seed), ROUNDS)
        except AssertionError as error:
            return str(error)[:70]
    return None


def main() -> int:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        root = Path(folder).resolve()
        trials = [(seed, each) for seed in SEEDS for each in make_trials(root / str(seed), seed, stack)]
        assert failure(trials) is None
        missed, found = 0, list(mutants())
        for mutant in found:
            name = f"{mutant.function.__qualname__}: {mutant.line}"
            with mutant.applied():
                noticed = failure(trials) or next((why for own, why in HARMLESS.items() if re.search(own, name)), None)
            missed += not noticed
            print(f"{name}\n    {noticed or 'MISSED'}", flush=True)
    print(f"{len(found)} reads, {missed} missed")
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
