"""POST /v1/embeddings: OpenAI's protocol over the index's own embedder."""

import json
from base64 import b64encode
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal

from aiohttp import web
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from ragserve.index.database import Vectors
from ragserve.pipeline import RagPipeline
from ragserve.pipeline.lookups import Lookups
from ragserve.pipeline.request import is_heavy
from ragserve.records import EVERYTHING
from ragserve.server.http import limits
from ragserve.server.http.errors import HttpError
from ragserve.server.http.keys import caller_of
from ragserve.server.http.wire import read_json
from ragserve.server.openai.chat import RAG_MODEL

_TEXTS_AT_ONCE = 32
_MOST_TEXTS = 2048
_DECIMALS = 8
_COPIES = 2  # A vector's text is in a piece and in the body, and then in the body and the socket's buffer.

Input = Annotated[str, Field(min_length=1, max_length=limits.MESSAGE_CHARS)]


def _as_texts(value: Any) -> Any:
    if isinstance(value, list) and any(isinstance(each, int | list) for each in value):
        raise ValueError("send text, not another model's tokens; in LangChain, set check_embedding_ctx_length=False")
    return [value] if isinstance(value, str) else value


class EmbeddingRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    input: Annotated[list[Input], BeforeValidator(_as_texts, json_schema_input_type=Input | list[Input])] = Field(
        min_length=1, max_length=_MOST_TEXTS, examples=["How long is parental leave?"]
    )
    model: str = Field(RAG_MODEL, max_length=4096, description="ragserve, or the embedder's own name")
    input_type: Literal["document", "passage", "query"] = Field("document", description="Some models tell them apart")
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, description="Only the embedder's own")
    user: Any = None


@dataclass(frozen=True)
class Embedding:
    index: int
    embedding: list[float] | str
    object: Literal["embedding"] = "embedding"


@dataclass(frozen=True)
class EmbeddingUsage:
    prompt_tokens: int
    total_tokens: int


@dataclass(frozen=True)
class EmbeddingList:
    """`warnings` is ragserve's addition."""

    model: str
    usage: EmbeddingUsage
    warnings: list[str]
    data: list[Embedding]
    object: Literal["list"] = "list"


class EmbeddingRoutes:
    def __init__(self, pipeline: RagPipeline) -> None:
        self._pipeline = pipeline

    async def embed(self, request: web.Request) -> web.Response:
        """Unit vectors from the embedder that the index uses."""
        body = await read_json(request, EmbeddingRequest)
        pieces, tokens, cut = list[bytes](), 0, 0
        for start in range(0, len(body.input), _TEXTS_AT_ONCE):
            texts = body.input[start : start + _TEXTS_AT_ONCE]
            embed = partial(Lookups.embed, texts=texts, as_queries=body.input_type == "query")
            done = await self._pipeline.lookups.in_turn(EVERYTHING, embed, is_heavy=is_heavy(sum(map(len, texts))))
            _check(body, done.model, len(done.vectors[0]))
            new = [_encoded(index, vector, body.encoding_format) for index, vector in enumerate(done.vectors, start)]
            caller_of(request).hold(_COPIES * sum(map(len, new)))
            pieces += new
            tokens += sum(min(count, done.max_tokens) for count in done.tokens)
            cut += sum(count > done.max_tokens for count in done.tokens)
        warnings = [f"{cut} of the texts went on past the {done.max_tokens} tokens that the embedder reads"] * bool(cut)
        head = {
            "object": "list",
            "model": done.model,
            "usage": vars(EmbeddingUsage(tokens, tokens)),
            "warnings": warnings,
        }
        pieces[0] = json.dumps(head).removesuffix("}").encode() + b', "data": [' + pieces[0]
        pieces[-1] += b"]}"
        return web.Response(body=b",".join(pieces), content_type="application/json")


def _check(body: EmbeddingRequest, name: str, dimensions: int) -> None:
    """Vectors of another model or length would be stored beside others that they cannot be compared with."""
    if body.model not in (RAG_MODEL, name, name.rpartition("/")[2]):
        message = f"there is no embedding model {body.model!r} here; use {RAG_MODEL} or {name}"
        raise HttpError(404, message, param="model", code="model_not_found")
    if body.dimensions not in (None, dimensions):
        raise HttpError(400, f"dimensions: {name} gives {dimensions}; leave it out", param="dimensions")


def _encoded(index: int, vector: Vectors, form: str) -> bytes:
    """Each is written at once, since as Python's floats they would take several times the memory."""
    if form == "base64":
        values: str | list[float] = b64encode(vector.astype("<f4").tobytes()).decode()
    else:
        values = vector.astype(float).round(_DECIMALS).tolist()
    return json.dumps(vars(Embedding(index, values)), separators=(",", ":")).encode()
