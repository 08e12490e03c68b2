"""Replies under a JSON Schema, from random models that would otherwise write noise. `jsonschema` is the judge."""

import json
from contextlib import closing, contextmanager

import jsonschema
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers

from ragserve.device.cpu import CpuDevice
from ragserve.errors import GeneratorError, UsageError
from ragserve.generation.local import LocalGenerator
from ragserve.generation.protocol import unheard
from ragserve.generation.schema import Grammars, check_reply, read_schema
from ragserve.models.chat import ChatFormat
from ragserve.models.vocabulary import Vocabulary
from ragserve.placement.layout import Tuning
from ragserve.records import Message, Sampling
from tests import tiny
from tests.models import thinkers
from tests.simulated import SimulatedDevice

PLAIN = "{{ messages[-1].content }}"
QUESTION = [Message("user", '{"town": "Zürich", "years": null, "code": "AB-12"}')]
PROPERTIES = {
    "town": {"enum": ["Zürich", "Zug", "<|end|>"]},
    "years": {"anyOf": [{"type": "integer", "minimum": 1, "maximum": 99}, {"type": "null"}]},
    "code": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{2}$"},
    "tags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    "note": {"type": "string", "maxLength": 3},
}
FORM = {"type": "object", "properties": PROPERTIES, "required": list(PROPERTIES), "additionalProperties": False}


def chat_for(template=PLAIN, markers="special"):
    chat = thinkers.chat_for(template, markers)
    chat.backend.add_special_tokens(["<eos>"])
    return ChatFormat(Vocabulary(chat.backend, template, {}, frozenset([chat.backend.token_to_id("<eos>")]), None))


@contextmanager
def generating(folder, device=None, **options):
    with (
        tiny.rig(folder, device or CpuDevice(exact=True), "rd", **options) as rig,
        closing(LocalGenerator(chat_for(), rig.engine, rig.runner)) as generator,
    ):
        yield generator


def ask(generator, schema, max_tokens=120, on_text=unheard, **sampling):
    return generator.submit(QUESTION, Sampling(max_tokens, schema=schema, **sampling), on_text)


@pytest.fixture(scope="module")
def generator(tiny_llama):
    with generating(tiny_llama[0]) as generator:
        yield generator


def test_replies_are_on_one_line_in_order_and_valid_and_forced_tokens_share_a_pass(generator):
    pieces = []
    futures = [ask(generator, FORM, on_text=pieces.append, stop=('"',), repetition_penalty=1.2)]
    futures += [ask(generator, json.dumps(FORM), temperature=3.0, seed=seed) for seed in range(5)]
    replies = [future.result(60) for future in futures]
    for reply in replies:
        jsonschema.validate(value := json.loads(reply.text), FORM)
        assert (list(value), reply.finish_reason) == (list(PROPERTIES), "stop")
        assert json.dumps(value, ensure_ascii=False).startswith(reply.text.partition('"note"')[0])
        assert reply.passes < reply.completion_tokens / 2
    assert "".join(pieces) == replies[0].text and len({reply.text for reply in replies}) == 6


@pytest.mark.parametrize("value", [7, None, "<|end|> é\n", {"a": [1]}])
def test_a_reply_without_a_choice_is_written_exactly(generator, value):
    assert json.loads(ask(generator, {"const": value}).result(60).text) == value


@pytest.mark.parametrize("max_tokens", [1, 4, 20])
def test_a_reply_that_is_cut_short_says_so_even_among_forced_tokens(generator, max_tokens):
    reply = ask(generator, FORM, max_tokens).result(60)
    assert (reply.finish_reason, reply.completion_tokens) == ("length", max_tokens)


@pytest.mark.parametrize(("name", "device"), [("llama", SimulatedDevice), ("lfm2", lambda: CpuDevice(exact=True))])
def test_neither_guesses_nor_neighbours_change_a_reply(tmp_path, name, device):
    tiny.write_model(tmp_path, name)
    requests = [(None, 12), (FORM, 120), (None, 13), ({"type": "array", "items": {"enum": [1, 2]}, "minItems": 30}, 24)]
    with generating(tmp_path, device(), tuning=Tuning(speculation=False)) as generator:
        alone = [ask(generator, *request).result(60).text for request in requests]
    with generating(tmp_path, device()) as generator:
        futures = [ask(generator, *request) for request in requests]
        assert [future.result(60).text for future in futures] == alone
        assert generator.status().counters.accepted_tokens > 0


def test_a_grammar_that_leads_nowhere_fails_its_own_request_alone(generator):
    failing, other = ask(generator, {"$ref": "#"}), ask(generator, FORM)
    with pytest.raises(UsageError, match="cannot be enforced"):
        failing.result(60)
    assert other.result(60).finish_reason == "stop"


def accepts(chat, written, schema, opened="", may_reason=True):
    grammar = Grammars(chat).start(schema, opened, may_reason)
    for token in chat.backend.encode(written).ids:
        if not grammar.masks([])[0][token // 8] >> token % 8 & 1:
            return False
        grammar.advance(token)
    return grammar.is_complete


@pytest.mark.parametrize("markers", ["special", "added", "spelt"])
@pytest.mark.parametrize(
    ("template", "opened", "written"),
    [
        ("<think>", "", thinkers.TAGGED),
        ("<think>", "", thinkers.ANSWER),
        ("<think>", "<think>\n", thinkers.OPENED),
        ("<|channel>thought", "<|channel>thought\n", thinkers.GEMMA.removeprefix("<|channel>thought")),
        ("", "<|start|>assistant", thinkers.CHANNELS),
        ("", "<|start|>assistant", thinkers.FINAL),
    ],
)
def test_reasoning_is_free_and_the_answer_is_not(template, opened, written, markers):
    chat, schema = chat_for(template, markers), {"type": "boolean"}
    assert accepts(chat, written.replace(thinkers.ANSWER, "true"), schema, opened)
    assert not accepts(chat, written, schema, opened)


def test_a_model_that_is_not_asked_to_reason_answers_at_once():
    assert not accepts(chat_for(), "<think></think>true", {"type": "boolean"}, may_reason=False)


def test_a_long_reply_outlasts_the_matchers_limit_on_states():
    assert accepts(chat_for(), json.dumps("ab " * 1000), {"type": "string", "maxLength": 5000})


def test_forced_text_gains_no_space_from_a_tokenizer_that_adds_one():
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "a", "b", "ab", "▁ab", "</s>"]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("a", "b"), ("▁", "ab")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    chat = ChatFormat(Vocabulary(tokenizer, PLAIN, {}, frozenset([vocabulary["</s>"]]), None))
    forced = Grammars(chat).start({"const": "ab ab"}, "", False).forced()
    assert [pieces[token] for token in forced] == ["<0x22>", "ab", "▁ab", "<0x22>"]


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "string", "pattern": "(?=a)"}, r"\(\?=a\)"),
        ({"type": "string", "format": "colour"}, "colour"),
        ({"properties": {"a": {"type": "text"}}}, "text"),
        ({"properties": {"a": {"title": 3}}}, "properties/a/title"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "minimum"),
        ({"$ref": "other.json"}, "other.json"),
        ({"$ref": "#/$defs/0", "$defs": {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(2500)}}, "too large"),
        ({"enum": list(range(30_000))}, "shorten it to 100,000"),
        ("[" * 50_000, "not valid"),
        ("[]", "JSON object"),
        ({"const": {1}}, "not valid"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_schema_that_cannot_be_enforced_is_refused_by_its_part(schema, named):
    with pytest.raises(UsageError, match=named):
        read_schema(schema)


def doubling(keyword):
    """Its first part leads to the last by 2 ** 40 ways."""
    parts = {str(n): {keyword: [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)} | {"40": {"type": "integer"}}
    return {"$defs": parts, "properties": {"a": {"$ref": "#/$defs/0"}, "b": {"type": "integer"}}}


NODE = {"type": "object", "properties": {"a": {"$ref": "#"}}}


@pytest.mark.timeout(30, method="thread")
@pytest.mark.parametrize(
    ("schema", "reply", "named"),
    [
        (doubling("anyOf"), '{"a": "x"}', "by .ref"),
        (doubling("anyOf"), '{"a": 1, "b": "x"}', "at b: "),
        (doubling("allOf"), '{"a": 1, "b": "x"}', "at b: "),
        ({"anyOf": [NODE, NODE | {"required": ["a"]}]}, '{"a": ' * 40 + "1" + "}" * 40, "by .ref"),
        (FORM | {"required": []}, '{"years": 0}', "at years: "),
    ],
    ids=["alternatives", "beside alternatives", "beside conditions", "recursive", "no references"],
)
def test_a_reply_that_does_not_fit_is_refused_at_once_however_the_schema_nests(schema, reply, named):
    with pytest.raises(GeneratorError, match=named):
        check_reply(reply, schema)
