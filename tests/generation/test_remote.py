import asyncio
import json
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, closing

import pytest
from aiohttp import web
from tokenizers import Tokenizer, models, pre_tokenizers

from ragserve.errors import CancelledError, GeneratorError, ModelError, UsageError
from ragserve.generation import remote
from ragserve.generation.remote import RemoteGenerator
from ragserve.records import Message, Sampling
from ragserve.threads import LoopThread
from tests.models import thinkers

PATIENCE_S = 60
HANG = object()
QUESTION = [Message("user", "hello")]


def chunk(content=None, finish_reason=None, **fields):
    choice = {"delta": {"content": content, **fields}, "finish_reason": finish_reason}
    return f"data: {json.dumps({'choices': [choice]}, ensure_ascii=False)}\r\n\r\n".encode()


class Peer:
    """An OpenAI-compatible server that plays a script, a byte at a time."""

    def __init__(self):
        self.cards = [{"id": "served"}]
        self.script = [chunk("hi"), chunk(finish_reason="stop"), b"data: [DONE]\n\n"]
        self.refusal = None
        self.objection = lambda body: None
        self.native = {}
        self.requests = []
        self.hanging, self.left = threading.Event(), threading.Event()

    async def start(self):
        app = web.Application()
        app.add_routes([web.get("/v1/models", self.models), web.post("/v1/chat/completions", self.complete)])
        app.add_routes([web.route("*", "/api/{name}", self.api)])
        self.runner = web.AppRunner(app, handler_cancellation=True)
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self.runner.addresses[0][1]}"

    async def models(self, request):
        return web.json_response({"data": self.cards})

    async def api(self, request):
        value = self.native.get(request.match_info["name"])
        return web.json_response(value, status=200 if value else 404)

    async def complete(self, request):
        self.requests.append((request.headers.get("Authorization"), await request.json()))
        if objection := self.objection(self.requests[-1][1]):
            return web.json_response({"error": {"message": objection}}, status=400)
        if self.refusal:
            return web.Response(status=self.refusal[0], text=self.refusal[1])
        response = web.StreamResponse()
        await response.prepare(request)
        for step in self.script:
            if step is HANG:
                self.hanging.set()
                try:
                    await asyncio.Event().wait()
                finally:
                    self.left.set()
            for index in range(len(step)):
                await response.write(step[index : index + 1])
        return response


@pytest.fixture
def peer():
    with closing(LoopThread("peer")) as loop:
        peer = Peer()
        loop.run(peer.start())
        yield peer
        loop.run(peer.runner.cleanup())


@pytest.fixture
def connect(peer):
    with ExitStack() as stack:

        def connect(path="/v1", key=None, model="served", max_context=8192, **options):
            return stack.enter_context(
                closing(RemoteGenerator.connect(peer.url + path, key, model, max_context, **options))
            )

        yield connect


def complete(generator, messages=QUESTION, **sampling):
    return generator.submit(messages, Sampling(**sampling), lambda text: None).result(PATIENCE_S)


def test_text_is_streamed_and_the_servers_usage_is_reported(peer, connect):
    usage = b'data: {"choices": [], "usage": {"prompt_tokens": 11, "completion_tokens": 4}}\n\n'
    peer.script = [b": ping\n\n", chunk(), chunk("鑫"), chunk("😊"), chunk(finish_reason="length"), usage]
    pieces = []
    done = connect(key="k").submit(QUESTION, Sampling(4, 0.0, 0.9, 0, ("x",)), pieces.append).result(PATIENCE_S)
    assert (pieces, done.text, done.finish_reason) == (["鑫", "😊"], "鑫😊", "length")
    assert (done.prompt_tokens, done.completion_tokens) == (11, 4)
    sent = {"model": "served", "messages": [{"role": "user", "content": "hello"}], "stream": True}
    sampling = {"max_tokens": 4, "temperature": 0.0, "top_p": 0.9, "seed": 0, "stop": ["x"]}
    assert peer.requests == [("Bearer k", sent | sampling | {"stream_options": {"include_usage": True}})]


@pytest.mark.parametrize("engine", ["vllm", "llamacpp", "unknown"])
def test_requests_with_other_salts_can_share_none_of_the_servers_cache(peer, connect, engine):
    peer.cards[0]["owned_by"] = engine
    for salt in ("one", "two", "one"):
        complete(connect(), cache_salt=salt)
    starts = [(body.get("cache_salt"), body["messages"][0]["content"].split("hello")[0]) for _, body in peer.requests]
    assert starts[0] == starts[2] != starts[1] and (starts[0] == ("one", "")) == (engine == "vllm")


@pytest.mark.parametrize("path", ["", "/", "/v1/", "/v1/chat/completions"])
def test_the_usual_spellings_of_the_url_work(connect, path):
    assert complete(connect(path)).text == "hi"


def test_the_servers_only_model_is_used_whatever_its_name_but_several_need_a_choice(peer, connect):
    assert connect(model="another").model == "served"
    peer.cards.append({"id": "second"})
    assert connect(model="second").model == "second"
    with pytest.raises(ModelError, match="served, second"):
        connect(model="another")


@pytest.mark.parametrize("window", [{"max_model_len": 512}, {"meta": {"n_ctx": 512}}])
def test_the_context_is_capped_by_the_servers_window(peer, connect, window):
    peer.cards[0] |= window
    assert (connect().max_context, connect(max_context=256).max_context) == (512, 256)


def test_thinking_is_switched_off_where_the_server_has_the_switch(peer, connect):
    peer.cards[0]["owned_by"] = "vllm"
    complete(connect())
    assert peer.requests[0][1]["chat_template_kwargs"] == {"enable_thinking": False}


@pytest.fixture
def words(tmp_path):
    """A model's folder, whose tokenizer counts words."""
    tokenizer = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["[TURN]"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


def test_the_models_tokenizer_counts_and_its_markers_are_sent_as_plain_text(peer, connect, words):
    generator = connect(model=str(words))
    assert generator.count_tokens(["three short words", ""]) == [3, 0]
    assert connect(model=str(words), is_named=False).count_tokens(["three short words", "1,250"]) == [6, 5]
    text = "a [TURN] b <|im_end|> c"
    complete(generator, [Message("user", text)])
    sent = peer.requests[0][1]["messages"][0]["content"]
    assert "[TURN]" not in sent and "<|im_end|>" not in sent
    assert sent.replace("\u200b", "") == text


@pytest.mark.parametrize(
    ("status", "body", "error", "words"),
    [
        (400, '{"error": {"message": "the prompt is too long"}}', UsageError, "the prompt is too long"),
        (401, '{"error": "bad key a-secret"}', GeneratorError, "check generator_key"),
        (429, '{"message": "slow down"}', GeneratorError, "HTTP 429: slow down"),
        (502, "<html>", GeneratorError, "HTTP 502"),
    ],
)
def test_a_refusal_is_explained_and_fails_alone(peer, connect, status, body, error, words):
    generator, peer.refusal = connect(key="a-secret"), (status, body)
    with pytest.raises(error, match=words) as refusal:
        complete(generator)
    assert "a-secret" not in str(refusal.value)
    peer.refusal = None
    assert complete(generator).text == "hi"


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        (b"", "before the answer was complete"),
        (b'data: {"error": {"message": "out of memory"}}\n\n', "failed: out of memory"),
        (chunk(finish_reason="abort"), r"complete \(abort\)"),
        (chunk(finish_reason="content_filter"), "content_filter"),
        (b"data: <html>\n\n", "does not follow OpenAI's protocol"),
        (b"data: [1]\n\n", "does not follow OpenAI's protocol"),
    ],
)
def test_a_broken_stream_is_an_error_and_never_half_an_answer(peer, connect, ending, words):
    peer.script = [chunk("half"), ending]
    with pytest.raises(GeneratorError, match=words):
        complete(connect())


def test_ollamas_names_and_its_empty_list_are_understood(peer, connect):
    peer.cards = [{"id": "qwen3:8b"}, {"id": "qwen3:latest"}]
    assert connect(model="qwen3").model == "qwen3:latest"
    peer.cards = None
    with pytest.raises(ModelError, match="serves no model"):
        connect()


def test_ollamas_window_and_tokenizer_come_from_its_own_routes(peer, connect, caplog):
    peer.cards[0]["owned_by"] = "library"
    assert 3900 < connect().max_context <= 4096
    peer.cards[0]["owned_by"] = "someone"
    assert connect().max_context == 8192
    info = {"model": "gpt2", "pre": "gpt-2", "tokens": ["a", "aa"], "merges": ["a a"]}
    peer.native["ps"] = {"models": [{"name": "other", "context_length": 9}, {"name": "served", "context_length": 2048}]}
    peer.native["show"] = {"model_info": {f"tokenizer.ggml.{key}": value for key, value in info.items()}}
    generator = connect()
    assert 1900 < generator.max_context <= 2048 and generator.count_tokens(["a" * 12]) == [6]
    assert not caplog.text


def test_ollama_is_told_not_to_reason_and_a_model_that_cannot_still_answers(peer, connect):
    peer.cards[0]["owned_by"] = "library"
    peer.objection = lambda body: body.get("reasoning_effort", "none") != "none" and '"x" does not support thinking'
    generator = connect()
    assert [complete(generator, reasoning_effort=effort).text for effort in ("none", "high", "high")] == ["hi"] * 3
    assert [body.get("reasoning_effort") for _, body in peer.requests] == ["none", "high", None, None]


@pytest.mark.parametrize("prompt_tokens", [20, 400], ids=["as estimated", "more than estimated"])
def test_an_answer_is_never_given_more_room_than_the_window_has(peer, connect, prompt_tokens):
    peer.cards[0]["max_model_len"] = 512
    peer.objection = lambda body: prompt_tokens + body.get("max_tokens", 0) > 512 and "maximum context length is 512"
    assert complete(connect(), max_tokens=4000).text == "hi"
    assert len(peer.requests) == (1 if prompt_tokens == 20 else 2)


def test_a_refusal_teaches_the_window(peer, connect):
    generator = connect()
    peer.objection = lambda body: "request (700 tokens) exceeds the available context size (512 tokens), try more"
    with pytest.raises(UsageError, match="exceeds"):
        complete(generator)
    assert generator.max_context == 512


@pytest.mark.parametrize("thought", [chunk(reasoning_content="Hm"), chunk("<think>Hm</think>")], ids=["field", "tags"])
def test_a_model_that_always_reasons_has_room_for_it_in_its_first_reply(peer, connect, thought):
    peer.script.insert(0, thought)
    generator, sampling, pieces = connect(), Sampling(256, reasoning_tokens=1024), []
    for _ in range(2):
        generator.submit(QUESTION, sampling, pieces.append, pieces.append).result(PATIENCE_S)
    assert pieces == ["Hm", "hi"] * 2 and [body["max_tokens"] for _, body in peer.requests] == [256, 1280, 1280]


def test_a_server_that_refuses_a_system_message_gets_its_words_from_the_user_from_then_on(peer, connect):
    peer.objection = lambda body: body["messages"][0]["role"] == "system" and "System role not supported"
    generator = connect()
    assert [complete(generator, [Message("system", "Be brief."), *QUESTION]).text for _ in range(2)] == ["hi", "hi"]
    assert [body["messages"] for _, body in peer.requests[1:]] == [
        [{"role": "user", "content": "Be brief.\n\nhello"}]
    ] * 2


def test_sampling_settings_go_by_the_servers_names(peer, connect):
    peer.cards[0]["owned_by"] = "llamacpp"
    complete(connect(), min_p=0.1, presence_penalty=0.5, repetition_penalty=1.1)
    assert {"min_p": 0.1, "presence_penalty": 0.5, "repeat_penalty": 1.1}.items() <= peer.requests[0][1].items()


def streamed(generator):
    texts, thoughts = [], []
    done = generator.submit(QUESTION, Sampling(), texts.append, thoughts.append).result(PATIENCE_S)
    return (done.reasoning, done.text), ("".join(thoughts), "".join(texts))


@pytest.mark.parametrize(
    "script",
    [
        [chunk(reasoning_content="Hm."), chunk("Yes")],
        [chunk(reasoning="Hm."), chunk("\n\nYes")],
        [chunk("<thi"), chunk("nk>Hm.</"), chunk("think>\nYes")],
    ],
)
def test_reasoning_comes_apart_however_the_server_sends_it(peer, connect, script):
    peer.script = [*script, chunk(finish_reason="stop")]
    assert streamed(connect()) == (("Hm.", "Yes"),) * 2


def test_reasoning_that_the_servers_template_opened_is_known_from_the_template_or_the_last_reply(peer, connect, words):
    peer.script = [chunk("Hm."), chunk("</think>"), chunk(" Yes"), chunk(finish_reason="stop")]
    generator = connect()
    assert streamed(generator)[0] == ("Hm.", "Yes")
    assert streamed(generator) == (("Hm.", "Yes"),) * 2
    chat = thinkers.chat_for("")
    chat.backend.save(str(words / "tokenizer.json"))
    (words / "chat_template.jinja").write_text("{{ messages[0].content }}<think>")
    assert streamed(connect(model=str(words))) == (("Hm.", "Yes"),) * 2
    peer.script = [chunk("Hm"), chunk(finish_reason="length")]
    assert streamed(generator) == (("Hm", ""),) * 2
    peer.script = [chunk("Yes"), chunk(finish_reason="stop")]
    assert streamed(generator) == (("", "Yes"),) * 2


@pytest.mark.parametrize("text", ["The closing tag is </think>.", "Write `</think>` last."])
def test_an_answer_that_speaks_of_the_closing_tag_is_whole(peer, connect, text):
    peer.script, generator = [chunk(text), chunk(finish_reason="stop")], connect()
    assert [streamed(generator) for _ in range(2)] == [(("", text),) * 2] * 2


def test_an_answer_to_a_prompt_that_the_server_cut_is_not_used_and_the_next_prompt_is_shorter(peer, connect, words):
    peer.script.insert(2, b'data: {"choices": [], "usage": {"prompt_tokens": 512}}\n\n')
    generator = connect(model=str(words))
    assert complete(generator, [Message("user", "word " * 500)]).text == "hi"
    with pytest.raises(GeneratorError, match="cut the prompt to 512 tokens"):
        complete(generator, [Message("user", "word " * 1000)])
    assert 256 < generator.max_context < 512


def test_silence_times_out(peer, connect, monkeypatch):
    monkeypatch.setattr(remote, "SILENCE_S", 0.05)
    peer.script = [HANG]
    with pytest.raises(GeneratorError, match="sent nothing"):
        complete(connect())


def test_a_wrong_address_is_reported_without_its_password(connect):
    with pytest.raises(GeneratorError, match="usually ends in /v1"):
        connect("/api")
    with socket.socket() as deaf, pytest.raises(GeneratorError, match=r"cannot reach http://127\.0\.0\.1"):
        deaf.bind(("127.0.0.1", 0))
        RemoteGenerator.connect(f"http://me:password@127.0.0.1:{deaf.getsockname()[1]}/v1", None, "served", 512)


def test_cancelling_closes_the_connection(peer, connect):
    peer.script = [chunk("a"), HANG]
    future = connect().submit(QUESTION, Sampling(), lambda text: None)
    assert peer.hanging.wait(PATIENCE_S)
    assert future.cancel()
    assert peer.left.wait(PATIENCE_S)


def test_closing_fails_what_is_pending_and_what_comes_later(peer, connect):
    peer.script = [HANG]
    generator = connect()
    future = generator.submit(QUESTION, Sampling(), lambda text: None)
    generator.close()
    assert isinstance(future.exception(PATIENCE_S), CancelledError)
    with pytest.raises(CancelledError):
        complete(generator)


def test_it_needs_neither_torch_nor_pydantic():
    check = "import sys, ragserve.generation.remote; print({'torch', 'pydantic'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", check], capture_output=True, text=True).stdout == "set()\n"


def test_a_schema_is_passed_on_and_the_reply_is_checked(peer, connect):
    generator, schema = connect(), {"properties": {"b": {"type": "string"}, "a": {"type": "integer"}}}

    def reply(text, ending="stop"):
        peer.script = [chunk(text, ending)]
        return complete(generator, schema=json.dumps(schema), stop=("}",))

    assert json.loads(reply('{"a": 1, "b": "</think>"}').text) == {"a": 1, "b": "</think>"}
    assert peer.requests[0][1]["response_format"]["json_schema"]["schema"] == schema
    assert "stop" not in peer.requests[0][1]
    assert reply('{"a', "length").finish_reason == "length"
    for text, cause in [('{"a": "one"}', "at a: "), ("Sure!", "must support response_format")]:
        with pytest.raises(GeneratorError, match=cause):
            reply(text)
