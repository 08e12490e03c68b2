"""Finds out what another server serves: the model, the engine, the window and the tokenizer."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ragserve import hub
from ragserve.errors import GeneratorError, ModelError, UsageError
from ragserve.generation.remote.endpoint import CONNECT_S, Endpoint
from ragserve.models.gguf_vocabulary import gguf_vocabulary
from ragserve.models.vocabulary import Vocabulary, read_vocabulary

_OWN_NAMES = ("vllm", "llamacpp", "sglang", "ragserve")  # What these engines give as a model's owner.
_OLLAMA_WINDOW = 4096  # Its default on most cards.
_OLLAMA_LOAD_S = 300.0
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")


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
    if served.engine or window:
        return served
    native = replace(endpoint, url=endpoint.url.removesuffix("/v1"))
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
    await _optional(native, "/api/generate", {"model": served.model, "stream": False}, _OLLAMA_LOAD_S)
    loaded = (await _optional(native, "/api/ps")).get("models") or ()
    window = next((each.get("context_length") for each in loaded if each.get("name") == served.model), None)
    shown = await _optional(native, "/api/show", {"model": served.model, "verbose": True}, _OLLAMA_LOAD_S)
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
