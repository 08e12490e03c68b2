"""Seeded requests from the whole range of every limit in docs/http.md.

Each size is usually an ordinary one. Otherwise it is drawn evenly on a log scale, or is the limit, or is just past it.
"""

import json
import random
import re
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from benchmarks.exchange import FIRM, Call, posting
from ragserve.config import MAX_TOKENS, MAX_TOP_K
from ragserve.documents.limits import MAX_HTML_TAG_CHARS
from ragserve.ingest.uploads import NAME_BYTES
from ragserve.server.http import limits

QUESTIONS = [json.loads(line)["question"] for line in (FIRM.parent / "questions.jsonl").read_text("utf-8").splitlines()]
SCRIPTS = [
    "How many days of holiday do the staff in the workshop get, and who approves an order for timber? ",
    "Wie groß ist die Lackierkabine, und wer prüft die Feuerlöscher? ",
    "Сколько дней отпуска положено сотрудникам мастерской? ",
    "ما هي ساعات عمل المقصف في الشركة؟ ",
    "车间的员工每年有多少天假期，谁来批准订单？",
    "कार्यशाला के कर्मचारियों को कितनी छुट्टी मिलती है? ",
    "holiday 😀👩‍🔧🪚 ",
    "a",
    " -",
]
_KINDS = {"search": 34, "question": 30, "light": 6, "upload": 7, "documents": 5, "malformed": 8, "embed": 4, "mcp": 4}
_UPLOAD_NAMES = 4
_EMBEDDED_TEXTS = 2048
_BURST, _BURST_EVERY = 100, 700
_FULL_WINDOW_EVERY = 700


def text(draw: random.Random, chars: int, script: str | None = None) -> str:
    """Words of one script in a random order, so that no cache has seen them."""
    script = script or draw.choice(SCRIPTS)
    words = [f"{word} " for word in script.split()] if script.endswith(" ") else list(script)
    return "".join(draw.choices(words, k=chars // min(map(len, words)) + 1))[:chars]


def long_history(emoji: str = "😀") -> list[dict[str, str]]:
    """Just under 1 MB, in strings that the emoji widens to four bytes a character."""
    return [{"role": role, "content": "and so on " * 9_900 + emoji} for role in ("user", "assistant") * 5]


def rounds(seed: int, count: int, window_tokens: int) -> list[list[Call]]:
    """`count` calls in all. The calls of one round are sent at once: most rounds have one, and a burst has 100."""
    draw, made = random.Random(seed), list[list[Call]]()
    burst = posting(
        "burst", "/query", {"question": QUESTIONS[0], "history": long_history()}, leaves="waiting", wait_s=2
    )
    total, next_burst, next_full = 0, 200, 20
    while total < count:
        if total >= next_burst and total + _BURST <= count:
            made.append([burst] * _BURST)
            next_burst += _BURST_EVERY
        elif total >= next_full:
            made.append([_full_window(draw, window_tokens)])
            next_full += _FULL_WINDOW_EVERY
        else:
            [kind] = draw.choices(list(_KINDS), list(_KINDS.values()))
            made.append([_MAKERS[kind](draw)])
        total += len(made[-1])
    return made


def _size(draw: random.Random, usual: int, limit: int) -> int:
    [how] = draw.choices(["usual", "any", "limit", "past"], [70, 24, 5, 1])
    anywhere = round(limit ** draw.random())
    return {"usual": usual, "any": anywhere, "limit": limit, "past": limit + 1}[how]


def _asking(draw: random.Random) -> dict[str, Any]:
    chars, turns = _size(draw, 0, limits.MESSAGE_CHARS), _size(draw, 0, limits.HISTORY_MESSAGES)
    turn_chars = min(_size(draw, 80, limits.MESSAGE_CHARS), limits.JSON_BYTES // max(turns, 1))
    roles = draw.choice([("user", "assistant")] * 9 + [("system", "system")])
    script = draw.choice(SCRIPTS)
    body: dict[str, Any] = {
        "question": text(draw, chars) if chars else draw.choice(QUESTIONS),
        "history": [{"role": roles[turn % 2], "content": text(draw, turn_chars, script)} for turn in range(turns)],
    }
    if top_k := _size(draw, 0, MAX_TOP_K):
        body["top_k"] = top_k
    if chars := _size(draw, 0, 4096):
        body["where"] = "*" * chars if chars < 4 else f"*{text(draw, chars - 2)}*"
    return body


def _leaving(draw: random.Random, call: Call, longest_s: float) -> Call:
    [leaves] = draw.choices(["waiting", "unread", "sending"], [8, 1, 1])
    return replace(call, leaves=leaves, wait_s=draw.uniform(0, longest_s))  # type: ignore[arg-type]


def _search(draw: random.Random) -> Call:
    call = posting(
        "search",
        "/search",
        _asking(draw) | {"mode": draw.choice(["hybrid", "dense", "keyword"]), "sentences": draw.random() < 0.1},
    )
    return _leaving(draw, call, 0.2) if draw.random() < 0.1 else call


def _question(draw: random.Random) -> Call:
    """Its client leaves within three seconds, since reading them all to the end would take hours of a small CPU."""
    body = _asking(draw) | {
        "max_tokens": _size(draw, 4, MAX_TOKENS),
        "stop": [text(draw, _size(draw, 8, 1000)) for _ in range(_size(draw, 0, 16))],
        "keep": draw.choice(["auto", "auto", 0.05, 0.5, 1]),
        "temperature": draw.choice([0, 0.7, 2]),
        "stream": draw.random() < 0.5,
    }
    if draw.random() < 0.7:
        return _leaving(draw, posting("question", "/query", body), 3)
    body.pop("top_k", None)
    body["messages"] = [*body.pop("history"), {"role": "user", "content": body.pop("question")}]
    return _leaving(draw, posting("chat", "/v1/chat/completions", body | {"model": "ragserve"}), 3)


def _light(draw: random.Random) -> Call:
    body = {"question": draw.choice(QUESTIONS), "top_k": 1, "max_tokens": 3, "stream": draw.random() < 0.5}
    return posting("light", "/query", body)


def _full_window(draw: random.Random, window_tokens: int) -> Call:
    """A prompt that fills the window as far as any may, and whose client waits for its first token."""
    history = [{"role": "user", "content": text(draw, 400, SCRIPTS[0])} for _ in range(window_tokens // 64)]
    body = {"question": QUESTIONS[0], "history": history[: limits.HISTORY_MESSAGES], "top_k": MAX_TOP_K, "keep": 1}
    return posting("full window", "/query", body | {"max_tokens": 8, "stream": True}, leaves="first text")


def _upload(draw: random.Random) -> Call:
    """Text is costly to embed, so the large uploads hold little of it: padded PDFs, and pages with a picture inside."""
    suffix, stem = draw.choice([".txt", ".md", ".csv", ".html", ".pdf", ".pdf"]), f"{draw.randrange(_UPLOAD_NAMES)}"
    if draw.random() < 0.15:
        return Call("delete", "DELETE", f"/documents/{stem}{suffix}")
    name = stem.ljust(_size(draw, 1, NAME_BYTES) - len(suffix), "n") + suffix
    name = re.sub(r"(.{200})n(?=n)", r"\1/", name)  # No part of a path may be as long as the whole.
    content = text(draw, min(_size(draw, 1500, limits.MESSAGE_CHARS), 20_000))
    call = Call("upload", "PUT", f"/documents/{quote(name)}", content.encode())
    if suffix == ".html":
        picture = b"A" * _size(draw, 1000, MAX_HTML_TAG_CHARS)
        call = replace(call, body=b'<img src="data:image/png;base64,' + picture + b'"><p>' + call.body)
    elif suffix == ".pdf":
        body = pdf(text(draw, 80, SCRIPTS[0]))
        call = replace(
            call, kind="pdf", body=body, padding_bytes=max(_size(draw, 0, limits.UPLOAD_BYTES) - len(body), 0)
        )
    return _leaving(draw, call, 0.5) if draw.random() < 0.15 else call


def pdf(line: str) -> bytes:
    stream = f"BT /F 9 Tf 50 700 Td ({line}) Tj ET"
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        "<</Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]/Contents 4 0 R/Resources<</Font<</F 5 0 R>>>>>>",
        f"<</Length {len(stream)}>>stream\n{stream}\nendstream",
        "<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>",
    ]
    body = "".join(f"{number} 0 obj{each}endobj\n" for number, each in enumerate(objects, start=1))
    return f"%PDF-1.4\n{body}trailer<</Root 1 0 R>>\n%%EOF\n".encode()


def _embed(draw: random.Random) -> Call:
    count = _size(draw, 2, _EMBEDDED_TEXTS)
    chars = min(_size(draw, 40, limits.MESSAGE_CHARS), limits.JSON_BYTES // count)
    call = posting("embeddings", "/v1/embeddings", {"input": [text(draw, chars) for _ in range(count)]})
    return _leaving(draw, call, 3) if count * min(chars, 1000) > 20_000 else call


def _mcp(draw: random.Random) -> Call:
    tool, arguments = draw.choice(
        [
            ("search", {"query": _asking(draw)["question"], "max_tokens": max(_size(draw, 500, MAX_TOKENS), 100)}),
            ("read", {"document": "hr/staff-handbook.md"}),
            ("list_documents", {}),
        ]
    )
    body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": tool, "arguments": arguments}}
    return posting("mcp", "/mcp", body)


def _malformed(draw: random.Random) -> Call:
    depth, values = _size(draw, 2, limits.JSON_DEPTH), _size(draw, 10, limits.JSON_BYTES // 3 - 40)
    body = draw.choice(
        [
            b'{"question": "q", "where": ' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}",
            b'{"question": "q", "history": [' + b"{}," * values + b"{}]}",
            b'{"question": "' + b"\xff" * values,
            b" " * _size(draw, 1, limits.JSON_BYTES),
        ]
    )
    return Call("malformed", "POST", draw.choice(["/query", "/search", "/v1/chat/completions"]), body)


_MAKERS = {
    "search": _search,
    "question": _question,
    "light": _light,
    "upload": _upload,
    "documents": lambda draw: Call(
        "documents", "GET", draw.choice(["/documents", "/documents/0.pdf", "/documents/1.md"])
    ),
    "malformed": _malformed,
    "embed": _embed,
    "mcp": _mcp,
}
