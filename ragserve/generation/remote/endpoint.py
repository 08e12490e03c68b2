"""Requests to another server, with every failure put in words that name its cure, and finding out what it serves."""

import json
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import urlencode

import aiohttp

from ragserve.errors import GeneratorError, ModelError, RemoteRefusalError, UsageError
from ragserve.models.gguf_vocabulary import gguf_vocabulary
from ragserve.models.vocabulary import Vocabulary, read_vocabulary
from ragserve.weights import hub

CONNECT_S = 10.0
_OWN_NAMES = ("vllm", "llamacpp", "sglang", "ragserve")  # What these engines give as a model's owner.
_OLLAMA_WINDOW = 4096  # Its default on most cards.
_LOAD_S = 300.0
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")


@dataclass(frozen=True)
class Endpoint:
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
            reason = error_message(json.loads(body))
        except ValueError:
            reason = "no reason given"
        if status in (400, 413, 422):
            return RemoteRefusalError(f"{self} refused the request: {reason}")
        hint = "; generator_url usually ends in /v1" if status == 404 else ""
        return GeneratorError(f"{self} answered HTTP {status}: {reason}{hint}")


def error_message(body: Any) -> str:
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
