"""POST /v1/rerank: the form that Cohere, Jina and llama.cpp share, over the pipeline's own scorer."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from aiohttp import web
from pydantic import BaseModel, Field

from ragserve.pipeline import RagPipeline
from ragserve.pipeline.lookups import Lookups
from ragserve.pipeline.request import is_heavy
from ragserve.records import EVERYTHING
from ragserve.server.http import limits
from ragserve.server.http.wire import json_response, read_json
from ragserve.server.routes.query import Text


class RerankText(BaseModel):
    text: Text


class RerankRequest(BaseModel, extra="forbid"):
    query: Text = Field(min_length=1, examples=["How long is parental leave?"])
    documents: list[Text | RerankText] = Field(max_length=limits.RERANKED_TEXTS, examples=[["It lasts 16 weeks."]])
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = False
    model: Any = Field(None, description="Any name: there is one scorer, and the reply names it")
    max_tokens_per_doc: Any = Field(None, description="Not used: the scorer reads 384 tokens of each pair")


@dataclass(frozen=True)
class Relevance:
    index: int
    relevance_score: float
    document: dict[str, str] | None


@dataclass(frozen=True)
class Reranking:
    model: str
    results: list[Relevance]


@dataclass(frozen=True)
class RerankRoutes:
    pipeline: RagPipeline

    async def rerank(self, request: web.Request) -> web.Response:
        """Order texts by how well they answer a query, the best first, with scores from 0 to 1."""
        body = await read_json(request, RerankRequest)
        texts = [each if isinstance(each, str) else each.text for each in body.documents]
        heavy = is_heavy(len(body.query), len(texts))
        judge = partial(Lookups.relevance, question=body.query, texts=texts)
        model, scores = await self.pipeline.lookups.in_turn(EVERYTHING, judge, is_heavy=heavy)
        best = sorted(range(len(texts)), key=lambda index: -scores[index])[: body.top_n]
        results = [Relevance(at, scores[at], {"text": texts[at]} if body.return_documents else None) for at in best]
        return json_response(Reranking(model, results))
