"""The real server, pipeline and store, with arithmetic in place of the three models."""

import json
import threading
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace

import pytest

from harness.client import Client
from harness.embedders import WordEmbedder
from ragserve import GeneratorError, RagPipeline
from ragserve.context import Context
from ragserve.generation.protocol import Completion, Generator, GeneratorStatus, estimate_tokens, unheard
from ragserve.generation.remote import RemoteGenerator
from ragserve.generation.schema import check_reply, read_schema
from ragserve.index import folder as index_folder
from ragserve.index.words import content_stems
from ragserve.pipeline import parts
from ragserve.records import Counters, Explanation, Plan, Prediction, Source
from ragserve.server.lifecycle import Server, listen
from ragserve.threads import settle
from ragserve.units import GIB, MIB

PLAN = Plan(
    layers={"gpu": 10, "ram": 8, "disk": 6},
    partitions={"ram": 1, "disk": 0},
    kv_tokens={"gpu": 4096, "ram": 0, "disk": 0},
    gpu_bytes={"layers": GIB, "kv_cache": 512 * MIB},
    ram_bytes={"layers": GIB, "helper_models": 200 * MIB},
    gpu_budget_bytes=2 * GIB,
    ram_budget_bytes=3 * GIB,
    predicted=Prediction(2.0, 30.0, "disk"),
)
COUNTERS = Counters(passes=7, pass_tokens=70, prefetch_stall_s=0.5)
_PARROT_URL = "http://127.0.0.1/parrot"


def score(pairs, check=None):
    """A sentence is relevant to a question as far as it has its words."""
    stems = [(content_stems(question), content_stems(sentence)) for question, sentence in pairs]
    return [20 * len(asked & held) / max(len(asked), 1) - 8 for asked, held in stems]


score.work_bytes = 0


class Embedder(WordEmbedder):
    max_tokens = 64


class Parrot(Generator):
    """Says `reply`, or else its whole prompt. While `speaking` is clear, it pauses after the first word.

    It fills in a form with what `fill` gives for its last message. If that is None, the form is cut short.
    """

    model, max_context = "parrot", 4096
    count_tokens = staticmethod(estimate_tokens)

    def __init__(self):
        self.reply = self.error = None
        self.fill, self.forms = lambda asked: None, []
        self.calls, self.futures, self.counters = [], [], COUNTERS
        self.speaking = threading.Event()
        self.speaking.set()

    def prompt_tokens(self, messages):
        return sum(estimate_tokens([message.content for message in messages]))

    def pieces(self, messages):
        first, space, rest = (self.reply or "\n".join(message.content for message in messages)).partition(" ")
        return [first, space + rest]

    def submit(self, messages, sampling, on_text, on_reasoning=unheard):
        if on_text is unheard:
            return self._filled(messages[-1].content, sampling)
        self.calls.append((messages, sampling))
        self.futures.append(future := Future())
        pieces, reasoning = self.pieces(messages), "Let me see." * (sampling.reasoning_effort != "none")
        said, ending = pieces[: sampling.max_tokens], "stop" if len(pieces) <= sampling.max_tokens else "length"

        def speak():
            if reasoning:
                on_reasoning(reasoning)
            for piece in said:
                if not future.done():
                    on_text(piece)
                self.speaking.wait()
            settle(
                future, Completion("".join(said), ending, self.prompt_tokens(messages), len(said), 0, 0.0, reasoning)
            )

        threading.Thread(target=speak, daemon=True).start()
        return future

    def _filled(self, asked, sampling):
        self.forms.append((asked, sampling))
        future, reply = Future(), self.fill(asked)
        if reply is not None:
            check_reply(json.dumps(reply), read_schema(sampling.schema))  # A grammar would admit nothing else.
        future.set_result(Completion(json.dumps(reply), "length" if reply is None else "stop", 0, 0, 0, 0.0))
        return future

    def fail(self, reason):
        self.error = GeneratorError(reason)
        for future in self.futures:
            settle(future, self.error)

    def failure(self):
        return self.error

    def close(self):
        self.speaking.set()


class Echo(Parrot):
    """Says the question alone, and claims a plan."""

    model, max_context = "acme/tiny", 65_536

    def pieces(self, messages):
        first, *rest = messages[-1].content.rpartition("\n\nQuestion: ")[2].split(" ")
        return [first, *(f" {word}" for word in rest)]

    def status(self):
        return GeneratorStatus(PLAN, running=sum(not each.done() for each in self.futures), counters=self.counters)


class ModellessPipeline(RagPipeline):
    """Its generator is `parrot`, unless the settings give a generator_url."""

    def __init__(self, parrot, **settings):
        super().__init__(**{"port": 0, "generator_url": _PARROT_URL} | settings)
        self.parrot = parrot

    def load(self, *docs):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(index_folder, "load_embedder", lambda name, *others: Embedder())
            patch.setattr(parts, "load_scorer", lambda *arguments: score)
            if str(self.settings.generator_url) == _PARROT_URL:
                patch.setattr(RemoteGenerator, "connect", lambda *arguments, **options: self.parrot)
            if docs:
                self.ingest(*docs)
            self.parts.start(create_index=True)


class EchoPipeline(ModellessPipeline):
    """For tests of the way to the client. Every question is answered, and `calls` holds each as a `Request`.

    Its sources are the first passage of each document, and then `texts`, of which the last line is kept.
    """

    def __init__(self, **settings):
        super().__init__(Echo(), **settings)
        self.calls, self.texts = [], {}
        self.parts.builder = lambda check: self

    def load(self):
        super().load()
        stage, submit = self.parts.running, self.parts.running.submit
        stage.submit = lambda request: self.calls.append(request) or submit(request)

    def build(self, request):
        with self.parts.knowledge().view(request.scope) as view:
            sources = [source for each in view.listing() for source in view.read(each.document, [0])]
        sources += [Source(name, None, text, 1.0, name) for name, text in self.texts.items()]
        kept = (replace(each, kept=((each.text.rfind("\n") + 1, len(each.text)),)) for each in sources)
        return Context(
            Explanation("fact" if sources else "chat"), tuple(kept)[: request.settings.top_k], retrieved_tokens=6
        )


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


@contextmanager
def modelless(index, *drives, **settings):
    """A client, whose `parrot` is the generator unless the settings give a generator_url."""
    with ModellessPipeline(Parrot(), index=index, **settings) as pipeline, serving(pipeline, *drives) as client:
        yield client


@contextmanager
def serving(pipeline, *docs):
    with listen(pipeline.settings) as listener, Server(pipeline, listener) as server:
        pipeline.load(*docs)
        server.open()
        client = Client(server.url, pipeline)
        client.parrot, client.routes = getattr(pipeline, "parrot", None), server._runner.app.router.routes()
        try:
            yield client
        finally:
            if client.parrot:
                client.parrot.speaking.set()
