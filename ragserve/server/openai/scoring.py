"""The helper models as a service: OpenAI's embeddings, and the reranking that Cohere, Jina and llama.cpp share."""

import json
from base64 import b64encode
from functools import partial
from typing import Annotated, Any, Literal

from aiohttp import web
from pydantic import BaseModel, BeforeValidator, Field

from ragserve.index.database import Vectors
from ragserve.pipeline.lookups import Lookups
from ragserve.pipeline.request import is_heavy
from ragserve.server.http import limits
from ragserve.server.http.wire import HttpError
from ragserve.server.openai.chat import RAG_MODEL
from ragserve.server.routes.query import Text
from ragserve.server.service import Service

_TEXTS_AT_ONCE = 32
_MOST_TEXTS = 2048
_DECIMALS = 8
_COPIES = 2  # A vector's text is in a piece and in the body, and then in the body and the socket's buffer.

Input = Annotated[str, Field(min_length=1, max_length=limits.MESSAGE_CHARS)]


def _as_texts(value: Any) -> Any:
    if isinstance(value, list) and any(isinstance(each, int | list) for each in value):
        raise ValueError("send text, not another model's tokens; in LangChain, set check_embedding_ctx_length=False")
    return [value] if isinstance(value, str) else value


class EmbeddingRequest(BaseModel, extra="forbid"):
    input: Annotated[list[Input], BeforeValidator(_as_texts, json_schema_input_type=Input | list[Input])] = Field(
        min_length=1, max_length=_MOST_TEXTS, examples=["How long is parental leave?"]
    )
    model: str = Field(RAG_MODEL, max_length=4096, description="ragserve, or the embedder's own name")
    input_type: Literal["document", "passage", "query"] = Field("document", description="Some models tell them apart")
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, description="Only the embedder's own")
    user: Any = None


class RerankText(BaseModel):
    text: Text


class RerankRequest(BaseModel, extra="forbid"):
    query: Text = Field(min_length=1, examples=["How long is parental leave?"])
    documents: list[Text | RerankText] = Field(max_length=limits.RERANKED_TEXTS, examples=[["It lasts 16 weeks."]])
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = False
    model: Any = Field(None, description="Any name: there is one scorer, and the reply names it")
    max_tokens_per_doc: Any = Field(None, description="Not used: the scorer reads 384 tokens of each pair")


async def rerank(service: Service, body: RerankRequest) -> dict[str, Any]:
    """Order texts by how well they answer a query, the best first, with scores from 0 to 1."""
    texts = [each if isinstance(each, str) else each.text for each in body.documents]
    heavy = is_heavy(len(body.query), len(texts))
    model, scores = await service.look_up(Lookups.relevance, body.query, texts, is_heavy=heavy)
    best = sorted(range(len(texts)), key=lambda index: -scores[index])[: body.top_n]
    documents = [{"text": text} if body.return_documents else None for text in texts]
    results = [{"index": at, "relevance_score": scores[at], "document": documents[at]} for at in best]
    return {"model": model, "results": results}


async def embed(service: Service, body: EmbeddingRequest) -> web.Response:
    """Unit vectors from the embedder that the index uses."""
    embedding = partial(Lookups.embed, as_queries=body.input_type == "query")
    pieces, tokens, cut = list[bytes](), 0, 0
    for start in range(0, len(body.input), _TEXTS_AT_ONCE):
        texts = body.input[start : start + _TEXTS_AT_ONCE]
        done = await service.look_up(embedding, texts, is_heavy=is_heavy(sum(map(len, texts))))
        _check(body, done.model, len(done.vectors[0]))
        new = [_encoded(index, vector, body.encoding_format) for index, vector in enumerate(done.vectors, start)]
        service.hold(_COPIES * sum(map(len, new)))
        pieces += new
        tokens += sum(min(count, done.max_tokens) for count in done.tokens)
        cut += sum(count > done.max_tokens for count in done.tokens)
    warnings = [f"{cut} of the texts went on past the {done.max_tokens} tokens that the embedder reads"] * bool(cut)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    head = {"object": "list", "model": done.model, "usage": usage, "warnings": warnings}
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
    return json.dumps({"object": "embedding", "index": index, "embedding": values}, separators=(",", ":")).encode()
