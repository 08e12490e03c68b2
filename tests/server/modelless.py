"""The real server, pipeline and store, with arithmetic in place of the three models."""

import threading
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress

import pytest

from harness.client import Client
from harness.embedders import WordEmbedder
from ragserve import RagPipeline
from ragserve.generation.protocol import Completion, Generator, estimate_tokens
from ragserve.generation.remote.generator import RemoteGenerator
from ragserve.index import folder as index_folder
from ragserve.pipeline import parts
from ragserve.server.lifecycle import Server, listen
from ragserve.words import content_stems


def score(pairs, check=None):
    """A sentence is relevant to a question as far as it has its words."""
    stems = [(content_stems(question), content_stems(sentence)) for question, sentence in pairs]
    return [20 * len(asked & held) / max(len(asked), 1) - 8 for asked, held in stems]


score.work_bytes = 0


class Embedder(WordEmbedder):
    max_tokens = 64


class Parrot(Generator):
    """Says `reply`, or else its whole prompt. While `speaking` is clear, it pauses after the first word."""

    model, max_context = "parrot", 4096
    count_tokens = staticmethod(estimate_tokens)

    def __init__(self):
        self.reply = None
        self.calls = []
        self.speaking = threading.Event()
        self.speaking.set()

    def prompt_tokens(self, messages):
        return sum(estimate_tokens([message.content for message in messages]))

    def submit(self, messages, sampling, on_text, on_reasoning):
        self.calls.append((messages, sampling))
        text, future = self.reply or "\n".join(message.content for message in messages), Future()

        def speak():
            first, space, rest = text.partition(" ")
            on_text(first)
            self.speaking.wait()
            on_text(space + rest)
            with suppress(InvalidStateError):
                future.set_result(Completion(text, "stop", self.prompt_tokens(messages), 2, 0, 0.0))

        threading.Thread(target=speak, daemon=True).start()
        return future

    def close(self):
        self.speaking.set()


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


@contextmanager
def modelless(index, *docs, **settings):
    """A client, whose `parrot` is the generator unless the settings give a generator_url."""
    parrot = Parrot()
    pipeline = RagPipeline(**{"index": index, "port": 0, "generator_url": "http://127.0.0.1/parrot"} | settings)
    with pipeline, listen(pipeline.settings) as listener, Server(pipeline, listener) as server:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(index_folder, "load_embedder", lambda name, *others: Embedder())
            patch.setattr(parts, "load_scorer", lambda *arguments: score)
            if "generator_url" not in settings:
                patch.setattr(RemoteGenerator, "connect", lambda *arguments, **options: parrot)
            if docs:
                pipeline.ingest(*docs)
            pipeline.load()
        server.open()
        client = Client(server.url, pipeline)
        client.parrot, client.routes = parrot, server._runner.app.router.routes()
        yield client
