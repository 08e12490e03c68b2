"""The oracle is the official client, over each transport, with a key that opens one folder of two."""

import asyncio
import json
import os
import re
import sys
from contextlib import asynccontextmanager

import httpx2
import pytest
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

from ragserve import RagPipeline
from tests.server.modelless import modelless, write_files
from tests.server.office import KEY, RULES

HEADERS = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}


@asynccontextmanager
async def over_http(office, mode="auto"):
    async with httpx2.AsyncClient(headers=HEADERS, timeout=120, trust_env=False) as http:
        transport = streamable_http_client(f"{office.url}/mcp", http_client=http)
        async with Client(transport, mode=mode) as client:
            yield client


def over_stdio(*arguments):
    command = ["-m", "ragserve", "mcp", *map(str, arguments)]
    return Client(StdioServerParameters(command=sys.executable, args=command, env=dict(os.environ)))


async def text_of(client, tool, is_error=False, **arguments):
    result = await client.call_tool(tool, arguments)
    assert result.is_error == is_error, result.content
    return result.content[0].text


def call(office, tool, **arguments):
    async def run():
        async with over_http(office) as client:
            return await text_of(client, tool, **arguments)

    return asyncio.run(run())


@pytest.mark.parametrize("transport", ["http", "http, with a handshake", "stdio to a server", "stdio"])
def test_every_tool_works_inside_the_keys_folders(office, transport):
    generator = ["--generator-url", office.url, "--generator-key", KEY]
    connect = {
        "http": lambda: over_http(office),
        "http, with a handshake": lambda: over_http(office, "legacy"),
        "stdio to a server": lambda: over_stdio("--url", office.url, "--api-key", KEY),
        "stdio": lambda: over_stdio("--config", office.config, "--key-name", "staff", *generator),
    }[transport]

    async def run():
        async with connect() as client:
            assert {tool.name for tool in (await client.list_tools()).tools} == {
                "search",
                "read",
                "list_documents",
                "ask",
                "extract",
            }
            assert sorted((await text_of(client, "list_documents")).split("\n")) == [
                "Documents: 2",
                "leave.md",
                "rules.md",
            ]
            found = await text_of(client, "search", query="How long is parental leave?")
            assert found.startswith("[leave.md > Parental leave (part 0)]\nParental leave lasts 16 weeks.")
            assert "through the portal" in await text_of(client, "read", document="leave.md")
            assert "Borealis" not in await text_of(client, "search", query="Who is the merger with?", where="*")
            assert "no document" in await text_of(client, "read", True, document=str(office.secret))
            reply = await text_of(client, "ask", question="How long is parental leave?")
            answer, _, sources = reply.partition("Sources:")
            assert "16 weeks" in answer and "leave.md" in sources

    asyncio.run(run())


@pytest.mark.parametrize("max_tokens", [16, 40, 120, 400])
def test_search_keeps_to_its_budget_and_spends_it_on_the_answer(office, max_tokens):
    fact = call(office, "search", query="Where is the boathouse key kept?", max_tokens=max_tokens)
    summary = call(office, "search", query="Summarise rules.md", max_tokens=max_tokens)
    assert max(office.pipeline.count_tokens([fact, summary])) <= max_tokens
    assert "blue tin" in fact or max_tokens == 16
    assert office.pipeline.count_tokens([summary])[0] > max_tokens / 2


def test_search_takes_a_mode_and_top_k(office):
    found = call(office, "search", query="swept", mode="keyword", top_k=20)
    assert found.count("is swept daily") == len(RULES) - 1
    assert call(office, "search", query="swept", mode="dense", top_k=2).count("[rules.md") == 2


def test_reading_a_page_starts_at_its_top(tmp_path):
    pages = ["A cover.", " ".join(f"Line {number} of the second page." for number in range(80))]
    write_files(tmp_path / "docs", {"book.jsonl": "\n".join(json.dumps({"text": page}) for page in pages)})
    with modelless(tmp_path / "index", tmp_path / "docs") as client:
        assert "\nLine 0 of" in client.pipeline.lookups.read("book.jsonl", 0, 2, 200)


def test_a_caveat_is_in_the_text_that_any_openai_client_shows(office):
    body = {"model": "ragserve", "messages": [{"role": "user", "content": "How long is parental leave at Nike?"}]}
    reply = office.post("/v1/chat/completions", body, HEADERS).json
    assert reply["choices"][0]["message"]["content"].endswith("\n\nNote: No passage that the model saw mentions Nike")


def test_reading_on_from_each_note_gives_the_whole_document_once(office):
    texts = [call(office, "read", document="rules.md", max_tokens=150)]
    while goes_on := re.search(r"goes on at part (\d+)$", texts[-1]):
        texts.append(call(office, "read", document="rules.md", max_tokens=150, part=int(goes_on[1])))
    assert len(texts) > 2 and max(office.pipeline.count_tokens(texts)) <= 150
    assert [line for text in texts for line in text.split("\n") if line in RULES] == RULES


@pytest.mark.parametrize(
    ("tool", "arguments", "words"),
    [
        ("serch", {}, "did you mean search"),
        ("search", {"question": "q"}, "it takes query, max_tokens, where"),
        ("search", {"query": " "}, "empty"),
        ("search", {"query": "q", "max_tokens": 0}, "max_tokens: "),
        ("read", {"document": "rules.md", "part": 99}, "no part 99"),
        ("read", {"document": "rules.md", "page": 2}, "no text on page 2"),
        ("read", {"document": "rules.md", "max_tokens": 16}, "raise max_tokens"),
    ],
)
def test_a_mistake_is_a_result_that_names_its_cure(office, tool, arguments, words):
    assert words in call(office, tool, is_error=True, **arguments)


def test_the_route_is_under_the_servers_keys_and_limits(office):
    listing = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
    assert office.post("/mcp", listing).status == 401
    assert office.post("/mcp", listing, HEADERS | {"Origin": "http://localhost:1"}).status == 403
    assert office.post("/mcp", None, HEADERS | {"Content-Length": str(2**21)}).status == 413
    assert office.get("/mcp", HEADERS).status == 405


def test_a_search_over_http_marks_the_matching_sentences_if_asked(office):
    source = office.post("/search", {"question": "Where is the boathouse key?", "sentences": True}, HEADERS).json[0]
    assert [source["text"][start:end] for start, end in source["kept"]] == ["The boathouse key is in the blue tin."]


def test_a_search_needs_no_generator(office):
    with RagPipeline(office.config, generator_url=office.url) as pipeline:  # It would refuse, for want of a key.
        context = pipeline.lookups.context("How long is parental leave?", 50, None)
    assert "16 weeks" in context.reply
