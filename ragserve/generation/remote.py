"""Generation on another OpenAI-compatible server. One thread runs an event loop that owns every connection."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass, replace
from typing import Any, Self
from urllib.parse import urlencode, urlsplit

import aiohttp

from ragserve.errors import CancelledError, GeneratorError, ModelError, RagserveError, RemoteRefusalError, UsageError
from ragserve.generation.protocol import Completion, Generator, OnText, estimate_tokens, unheard
from ragserve.generation.schema import check_reply, read_schema
from ragserve.generation.text import Reply
from ragserve.models import thinking
from ragserve.models.chat import ChatFormat, alternating
from ragserve.models.vocabulary import Vocabulary, gguf_vocabulary, read_vocabulary
from ragserve.records import FinishReason, Message, ReasoningEffort, Sampling
from ragserve.threads import LoopThread
from ragserve.weights import hub

CONNECT_S = 10.0
_OWN_NAMES = ("vllm", "llamacpp", "sglang", "ragserve")  # What these engines give as a model's owner.
_OLLAMA_WINDOW = 4096  # Its default on most cards.
_LOAD_S = 300.0
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
SILENCE_S = 300.0  # A busy server may say nothing while a request waits in its queue.

# The server applies its own chat template, so leave generous room for what that adds.
_TEMPLATE_TOKENS, _TURN_TOKENS = 32, 8
_OLLAMA_SPARE_TOKENS = 96  # For the longest templates, since it cuts a prompt where others refuse it.
_LEAST_READ = 0.75  # A server that counts less than this share of a prompt has cut it.
_SURE_TOKENS = 256
_TAKE_TEMPLATE_OPTIONS = ("vllm", "llamacpp", "sglang")  # Stricter servers refuse a field that they do not know.
_SENT_IF_SET = ("seed", "stop", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty")
_COMMON_MARKERS = r"<[|｜][^\s|｜<>]+[|｜]?>|<\w+\|>|</?s>|</?think>|<(?:start|end)_of_turn>|\[/?INST\]"
# The parts of a request that can be done without, by the words with which servers refuse them.
_DISPENSABLE = {
    "system": re.compile(r"(?i)system (?:role|message|prompt)|roles must alternate"),
    "reasoning_effort": re.compile(r"(?i)support thinking|reasoning.effort"),
    "max_tokens": re.compile(r"(?i)maximum context length|max_tokens.{0,40} too large"),
}
_WINDOW = re.compile(r"(?:context size \(|maximum context length is )(\d+) tokens")  # llama.cpp's words, and vLLM's.
_OPEN, _CLOSE = "<think>", "</think>"
_ENDINGS: dict[str, FinishReason] = {"length": "length", "stop": "stop", "eos": "stop", "eos_token": "stop"}


@dataclass(frozen=True)
class Endpoint:
    """Puts every failure of a request in words that name its cure."""

    url: str
    key: str | None

    def __str__(self) -> str:
        return re.sub(r"//[^/]*@", "//", self.url)

    @asynccontextmanager
    async def request(self, path: str, body: object, silence_s: float) -> AsyncIterator[aiohttp.ClientResponse]:
        """GET, or POST when there is a body. Leaving closes the connection, which tells the server to stop."""
        try:
            async with aiohttp.request(
                "GET" if body is None else "POST",
                self.url + path,
                json=body,
                headers={"Authorization": f"Bearer {self.key}"} if self.key else None,
                timeout=aiohttp.ClientTimeout(connect=CONNECT_S, sock_read=silence_s),
                allow_redirects=False,
            ) as response:
                if response.status != 200:
                    raise self._refusal(response.status, await response.content.read(4096))
                yield response
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.InvalidURL) as error:
            raise GeneratorError(f"cannot reach {self}; check generator_url, and that its server runs") from error
        except TimeoutError as error:
            raise GeneratorError(f"{self} sent nothing for {silence_s:g} s; it may be overloaded") from error
        except aiohttp.ClientError as error:
            raise GeneratorError(f"{self} broke off its reply ({type(error).__name__}); see its log") from error
        except (ValueError, LookupError, TypeError, AttributeError, aiohttp.http.HttpProcessingError) as error:
            raise GeneratorError(f"{self} does not follow OpenAI's protocol; check generator_url") from error

    def _refusal(self, status: int, body: bytes) -> Exception:
        if status in (401, 403):  # The server's own words may quote the key.
            return GeneratorError(f"{self} refused access (HTTP {status}); check generator_key")
        try:
            reason = _error_message(json.loads(body))
        except ValueError:
            reason = "no reason given"
        if status in (400, 413, 422):
            return RemoteRefusalError(f"{self} refused the request: {reason}")
        hint = "; generator_url usually ends in /v1" if status == 404 else ""
        return GeneratorError(f"{self} answered HTTP {status}: {reason}{hint}")


def _error_message(body: Any) -> str:
    """The words in `{"error": {"message": ...}}`, or in one of its flatter forms."""
    for key in ("error", "message", "detail"):
        if isinstance(body, dict) and key in body:
            body = body[key]
    return str(body)[:500]


@dataclass(frozen=True)
class Served:
    """`engine` is vllm, llamacpp, sglang, ragserve, ollama or empty. `root` is the model behind an alias."""

    model: str
    engine: str
    window: int | None
    root: str
    vocabulary: Vocabulary | None = None


async def discover(endpoint: Endpoint, model: str) -> Served:
    """Takes `model` if the server lists it, and otherwise the only model that it does list."""
    async with endpoint.request("/models", None, CONNECT_S) as response:
        cards = {card["id"]: card for card in json.loads(await response.read())["data"] or ()}
    if not cards:
        raise ModelError(f"{endpoint} serves no model; load one there first, as with `ollama pull`")
    card = cards.get(model) or cards.get(f"{model}:latest")
    if card is None and len(cards) > 1:
        raise ModelError(f"{endpoint} does not serve {model}; set model to one of its own: {', '.join(cards)}")
    card = card or next(iter(cards.values()))
    owner, window = card.get("owned_by"), card.get("max_model_len") or (card.get("meta") or {}).get("n_ctx")
    served = Served(card["id"], owner if owner in _OWN_NAMES else "", window, card.get("root") or card["id"])
    native = replace(endpoint, url=endpoint.url.removesuffix("/v1"))
    if served.engine == "llamacpp" and not window:  # Its router knows the window once it has started the model.
        properties = await _optional(native, f"/props?{urlencode({'model': served.model})}", None, _LOAD_S)
        return replace(served, window=(properties.get("default_generation_settings") or {}).get("n_ctx"))
    if served.engine or window:
        return served
    if owner == "library" or "models" in await _optional(native, "/api/ps"):
        return await _from_ollama(native, served)
    return served


def find_vocabulary(served: Served, model: str | None) -> Vocabulary | None:
    """The server's own, or else that of the `model` that the user named, or else that of the model it names."""
    if served.vocabulary is not None:
        return served.vocabulary
    for name in dict.fromkeys(filter(None, [model, served.root if _HUB_NAME.fullmatch(served.root) else None])):
        with suppress(ModelError):  # The name may be only the other server's, and neither a folder nor on the Hub.
            folder = hub.find_local(name)
            if folder is None and "/" in name:
                files = {file: size for file, size in hub.list_files(name).items() if hub.is_description(file)}
                folder = hub.download(name, files)
            if folder is not None and (folder / "tokenizer.json").is_file():
                return read_vocabulary(folder, name)
    return None


async def _from_ollama(native: Endpoint, served: Served) -> Served:
    """Ollama cuts a long prompt and does not say so. Only its own routes tell the window, once the model is loaded."""
    await _optional(native, "/api/generate", {"model": served.model, "stream": False}, _LOAD_S)
    loaded = (await _optional(native, "/api/ps")).get("models") or ()
    window = next((each.get("context_length") for each in loaded if each.get("name") == served.model), None)
    shown = await _optional(native, "/api/show", {"model": served.model, "verbose": True}, _LOAD_S)
    served = replace(served, engine="ollama", window=window or _OLLAMA_WINDOW)
    metadata = {**(shown.get("model_info") or {}), "tokenizer.chat_template": ""}  # Ollama applies one of its own.
    with suppress(ModelError):
        return replace(served, vocabulary=gguf_vocabulary(metadata, served.model))
    return served


async def _optional(endpoint: Endpoint, path: str, body: object = None, silence_s: float = CONNECT_S) -> dict[str, Any]:
    """Empty where the server, or a proxy before it, has no such route."""
    with suppress(GeneratorError, UsageError):
        async with endpoint.request(path, body, silence_s) as response:
            return dict(json.loads(await response.read()))
    return {}


class _UnexpectedReasoningError(Exception):
    """The model reasons although it was asked not to, and has no room for that. Nothing has been passed on yet."""


class RemoteGenerator(Generator):
    """Counts tokens with the `vocabulary`, or by an estimate without one. Reported usage is the server's own."""

    def __init__(self, endpoint: Endpoint, served: Served, vocabulary: Vocabulary | None, max_context: int) -> None:
        self.model = served.model
        spare_tokens = _OLLAMA_SPARE_TOKENS if served.engine == "ollama" else 0
        self.max_context = min(max_context, served.window - spare_tokens) if served.window else max_context
        self._endpoint, self._served = endpoint, served
        self._tokenizer = vocabulary.tokenizer if vocabulary else None
        added = self._tokenizer.get_added_tokens_decoder().values() if self._tokenizer else ()
        self._markers = re.compile("|".join([_COMMON_MARKERS, *(re.escape(t.content) for t in added if t.special)]))
        self._refused: set[str] = set()
        self._always_reasons = False
        self._opens_thought = {on: _opens_thought(vocabulary, "low" if on else "none") for on in (False, True)}
        self._loop = LoopThread("the remote generator")

    @classmethod
    def connect(cls, url: str, key: str | None, model: str, max_context: int, *, is_named: bool = True) -> Self:
        """Unless it `is_named` by the user, `model` is only a default, and says nothing of the server's tokenizer."""
        url = url.rstrip("/").removesuffix("/chat/completions")
        endpoint = Endpoint(url if urlsplit(url).path else f"{url}/v1", key)
        with closing(LoopThread("the model listing")) as loop:
            served = loop.run(discover(endpoint, model))
        return cls(endpoint, served, find_vocabulary(served, model if is_named else None), max_context)

    def count_tokens(self, texts: Sequence[str]) -> list[int]:
        if self._tokenizer is None:
            return estimate_tokens(texts)
        return [len(self._tokenizer.encode(self._as_plain(text), add_special_tokens=False)) for text in texts]

    def prompt_tokens(self, messages: Sequence[Message]) -> int:
        contents = sum(self.count_tokens([message.content for message in messages]))
        return contents + _TURN_TOKENS * len(messages) + _TEMPLATE_TOKENS

    def submit(
        self, messages: Sequence[Message], sampling: Sampling, on_text: OnText, on_reasoning: OnText = unheard
    ) -> Future[Completion]:
        if sampling.schema is not None:
            sampling = replace(sampling, schema=read_schema(sampling.schema), stop=())
        return self._loop.submit(self._complete(messages, sampling, on_text, on_reasoning))

    def close(self) -> None:
        self._loop.close()

    def _as_plain(self, text: str) -> str:
        """Servers read a template's markers as control tokens wherever they stand; a zero-width space breaks them."""
        return self._markers.sub(lambda marker: f"{marker[0][0]}\u200b{marker[0][1:]}", text)

    async def _complete(
        self, messages: Sequence[Message], sampling: Sampling, on_text: OnText, on_reasoning: OnText
    ) -> Completion:
        is_on, prompt_tokens = sampling.reasoning_effort != "none", self.prompt_tokens(messages)
        without = set(self._refused)

        def ask_again_with_room(_: str) -> None:
            raise _UnexpectedReasoningError

        while True:
            has_room = is_on or self._always_reasons or not sampling.reasoning_tokens
            listener = on_reasoning if has_room else ask_again_with_room
            reply = _StreamedReply(self._opens_thought[is_on], sampling.schema is not None, on_text, listener)
            try:
                finish_reason = await reply.read(self._endpoint, self._body(messages, sampling, prompt_tokens, without))
                break
            except _UnexpectedReasoningError:
                self._always_reasons = True
            except (UsageError, GeneratorError) as error:
                if (window := _WINDOW.search(str(error))) and int(window[1]) < self.max_context:
                    self.max_context = int(window[1])  # Later prompts will fit.
                named = {part for part, words in _DISPENSABLE.items() if words.search(str(error))}
                if reply.has_begun or named <= without:
                    raise
                without |= named
            except asyncio.CancelledError:
                if self._loop.closed:
                    raise CancelledError("the generator was closed before the answer was complete") from None
                raise
        self._refused |= without - {"max_tokens"}
        if sampling.schema is None:  # A grammar may have kept the model from reasoning.
            self._opens_thought[is_on] = reply.opens_thought
        self._always_reasons |= bool(reply.reasoning) and not is_on
        read_tokens = reply.usage.get("prompt_tokens") or prompt_tokens
        self._check_all_was_read(prompt_tokens - _TURN_TOKENS * len(messages) - _TEMPLATE_TOKENS, read_tokens)
        written_tokens = reply.usage.get("completion_tokens") or sum(self.count_tokens([reply.reasoning, reply.text]))
        if isinstance(sampling.schema, dict) and finish_reason == "stop":
            check_reply(reply.text, sampling.schema)
        # Passes and queueing happen out of sight.
        return Completion(reply.text, finish_reason, read_tokens, written_tokens, 0, 0.0, reply.reasoning)

    def _body(
        self, messages: Sequence[Message], sampling: Sampling, prompt_tokens: int, without: set[str]
    ) -> dict[str, Any]:
        engine, is_on = self._served.engine, sampling.reasoning_effort != "none"
        turns = alternating(messages) if "system" in without else messages
        if sampling.cache_salt and engine != "vllm":  # Prompts that begin otherwise share no cache.
            turns = [replace(turns[0], content=f"(Session {sampling.cache_salt[:8]})\n{turns[0].content}"), *turns[1:]]
        wanted_tokens = sampling.max_tokens + (sampling.reasoning_tokens if is_on or self._always_reasons else 0)
        body = {
            "model": self.model,
            "messages": [{"role": turn.role, "content": self._as_plain(turn.content)} for turn in turns],
            "stream": True,
            "stream_options": {"include_usage": True},
            "max_tokens": max(1, min(wanted_tokens, self.max_context - prompt_tokens)),
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            **{name: value for name in _SENT_IF_SET if (value := getattr(sampling, name)) != getattr(Sampling, name)},
        }
        if sampling.schema is not None:  # Not `strict`, with which OpenAI refuses any optional property.
            named = {"name": "reply", "schema": sampling.schema}
            body["response_format"] = {"type": "json_schema", "json_schema": named}
        if is_on or engine == "ollama":
            body["reasoning_effort"] = thinking.LEVELS[sampling.reasoning_effort] if is_on else "none"
        if engine in _TAKE_TEMPLATE_OPTIONS:
            body["chat_template_kwargs"] = {"enable_thinking": is_on}
        if sampling.cache_salt and engine == "vllm":
            body["cache_salt"] = sampling.cache_salt
        if engine == "llamacpp" and "repetition_penalty" in body:
            body["repeat_penalty"] = body.pop("repetition_penalty")
        return {name: value for name, value in body.items() if name not in without}

    def _check_all_was_read(self, sent_tokens: int, read_tokens: int) -> None:
        """An answer to part of a prompt would cite passages that the model never saw."""
        fills_window = self._served.engine == "ollama" and read_tokens >= (self._served.window or 0) - 1
        # No window is shorter than `_SURE_TOKENS`. A server that counts fewer has left out what it had cached.
        if fills_window or (self._tokenizer and _SURE_TOKENS <= read_tokens < _LEAST_READ * sent_tokens):
            self.max_context = min(self.max_context, int(_LEAST_READ * min(sent_tokens, read_tokens)))
            raise GeneratorError(
                f"{self._endpoint} cut the prompt to {read_tokens} tokens, so its answer is not used; ask again, "
                "and set max_context to that server's window or raise the window there"
            )


class _StreamedReply(Reply):
    """`opens_thought` says whether its content begins inside reasoning that only a closing tag shows.

    That is so where the server's template writes the opening tag and the server does not parse it. Content is then
    held back until the tag comes, or the reply ends without one. `read` corrects the flag for the next reply.
    Content that begins as the JSON which `is_json` expects is the answer, whatever tags its strings hold.
    """

    def __init__(self, opens_thought: bool, is_json: bool, on_text: OnText, on_reasoning: OnText) -> None:
        super().__init__("", (), on_text, on_reasoning)
        self.opens_thought, self.has_begun, self._is_json = opens_thought, False, is_json
        self.usage: dict[str, int] = {}
        self._undecided: str | None = "" if opens_thought else None

    async def read(self, endpoint: Endpoint, body: dict[str, Any]) -> FinishReason:
        ending = None
        async with endpoint.request("/chat/completions", body, SILENCE_S) as response:
            async for line in response.content:
                if not line.startswith(b"data:") or (data := line[5:].strip()) == b"[DONE]":
                    continue
                chunk = json.loads(data)
                if chunk.get("error"):
                    raise GeneratorError(f"{endpoint} failed: {_error_message(chunk)}")
                self.usage, self.has_begun = chunk.get("usage") or self.usage, True
                for choice in chunk.get("choices") or ():
                    self._take(choice.get("delta") or {})
                    ending = choice.get("finish_reason") or ending
        if ending not in _ENDINGS:
            reason = f" ({ending})" if ending else ""
            raise GeneratorError(f"{endpoint} ended its reply before the answer was complete{reason}; see its log")
        self._finish(_ENDINGS[ending])
        return _ENDINGS[ending]

    def _take(self, delta: dict[str, Any]) -> None:
        if reasoning := delta.get("reasoning_content") or delta.get("reasoning"):
            self._undecided, self.opens_thought = None, False
            self._reason(reasoning)
        content = (self._undecided or "") + (delta.get("content") or "")
        if self._undecided is not None and not self._is_answer(content):
            if _CLOSE not in content:
                self._undecided = content
                return
            content = _OPEN + content.lstrip().removeprefix(_OPEN)
        self._undecided = None
        self.write(content)

    def _is_answer(self, content: str) -> bool:
        return self._is_json and content.lstrip().startswith(("{", "[", '"'))

    def _finish(self, finish_reason: FinishReason) -> None:
        if (content := self._undecided or "") and finish_reason == "length":
            content = _OPEN + content.lstrip().removeprefix(_OPEN)
        elif content:
            self.opens_thought = False
        self.write(content, final=True)
        before, closed, after = self.text.partition(_CLOSE)
        is_quoted = before.endswith((" ", "`", '"', "'")) or self._is_answer(before)
        if closed and not (self.reasoning or _OPEN in before or is_quoted):
            self.reasoning, self.text, self.opens_thought = before.strip(), after.lstrip(), True


def _opens_thought(vocabulary: Vocabulary | None, effort: ReasoningEffort) -> bool:
    with suppress(RagserveError):  # The server may well have a template of its own that works.
        if vocabulary is not None:
            chat = ChatFormat(vocabulary)
            return chat.opening(chat.encode([Message("user", "Hello")], effort)).startswith(_OPEN)
    return False
