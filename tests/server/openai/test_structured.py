"""JSON by schema and calls to functions, through the `openai` client, /query and Python. `fake` says the question."""

import json

import jsonschema
import openai
import pytest
from pydantic import BaseModel, field_validator

from harness.client import until
from harness.servers import MODEL
from ragserve import GeneratorError, UsageError
from ragserve.generation.schema import grammar_bytes
from tests.server.openai.test_chat import chat, connect, user

QUESTION, UNRELATED = "How long is parental leave?", "Who composed the opera Tosca?"


class Leave(BaseModel):
    weeks: int


class Trip(BaseModel):
    leave: Leave


TOOLS = [openai.pydantic_function_tool(Leave), openai.pydantic_function_tool(Trip)]


def test_the_real_model_fills_a_class_from_the_documents_streamed_or_not(real):
    request = {"model": "ragserve-sources", "messages": [user(QUESTION)], "response_format": Leave}
    whole = connect(real).chat.completions.parse(**request)
    with connect(real).chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion()
    for reply in (whole, streamed):
        assert (reply.choices[0].message.content, reply.choices[0].message.parsed) == ('{"weeks": 16}', Leave(weeks=16))
        assert reply.sources[0]["source"].endswith("leave.md")
    with pytest.raises(openai.LengthFinishReasonError):
        connect(real).chat.completions.parse(**request, max_tokens=3)
    assert real.pipeline.ask(QUESTION, schema=Leave).parsed == Leave(weeks=16)


def test_when_nothing_is_found_the_reply_is_a_refusal(real):
    request = {"model": "ragserve", "messages": [user(UNRELATED)]}
    with connect(real).chat.completions.stream(**request, response_format=Leave) as stream:
        replies = [
            stream.get_final_completion(),
            connect(real).chat.completions.parse(**request, response_format=Leave),
        ]
    replies.append(chat(real, user(UNRELATED), tools=TOOLS, tool_choice="required"))
    for message in (reply.choices[0].message for reply in replies):
        assert message.refusal.startswith("Nothing") and not (message.content or message.tool_calls)
    [part] = connect(real).responses.parse(model="ragserve", input=UNRELATED, text_format=Leave).output[0].content
    answer = real.post("/query", {"question": UNRELATED, "schema": {"type": "object"}}).json
    assert (answer["text"], answer["parsed"], answer["refusal"]) == ("", None, part.refusal)


def test_required_fields_are_not_filled_with_facts_about_another(real):
    answer = real.pipeline.ask("How long is parental leave at Siemens? Give Weeks in JSON.", schema=Leave)
    assert (answer.parsed, answer.refusal) == (None, "The passages found do not mention Siemens.")


def test_the_real_model_calls_one_of_the_functions_though_their_schemas_have_references(real):
    for tools in (TOOLS[1:], [TOOLS[1], openai.pydantic_function_tool(Trip, name="Other")]):
        reply = chat(real, user("Two weeks"), model=MODEL, tools=tools, tool_choice="required", max_tokens=40)
        [call] = reply.choices[0].message.tool_calls
        assert call.function.name in ("Trip", "Other") and reply.choices[0].finish_reason == "tool_calls"
        jsonschema.validate(json.loads(call.function.arguments), Trip.model_json_schema())


@pytest.mark.parametrize(
    ("choice", "said"),
    [
        ("required", '{"name": "Leave", "arguments": {"weeks": 2}}'),
        ({"type": "function", "function": {"name": "Leave"}}, '{"weeks": 2}'),
    ],
)
def test_a_call_is_streamed_as_a_call_and_not_as_text(fake, choice, said):
    request = {"model": "ragserve", "messages": [user(said)], "tools": TOOLS, "tool_choice": choice}
    with connect(fake).chat.completions.stream(**request) as stream:
        message = stream.get_final_completion().choices[0].message
    assert (message.content, message.tool_calls[0].function.parsed_arguments) == ("", Leave(weeks=2))
    [cut] = connect(fake).chat.completions.create(**request, max_tokens=1).choices
    assert (cut.finish_reason, cut.message.tool_calls) == ("length", None)


def test_a_tools_result_may_come_last_and_auto_says_that_it_gives_text(fake):
    called = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "clock", "arguments": "{}"}}]}
    reply = chat(fake, user("Time?"), called, {"role": "tool", "content": "9:00", "tool_call_id": "1"}, tools=TOOLS)
    assert reply.choices[0].message.content == "You called clock({}).\n\nIts result: 9:00\n\nTime?"
    assert "tool_choice auto" in reply.warnings[0] and not fake.pipeline.calls[0].retrieve
    assert chat(fake, user("hi"), tools=TOOLS, tool_choice="none").warnings == []


def test_the_model_is_shown_a_schema_and_json_object_is_any_object(fake):
    fake.post("/query", {"question": "1", "schema": {"type": "integer"}})
    chat(fake, user("{}"), response_format={"type": "json_object"})
    [(messages, _), (_, sampling)] = fake.parrot.calls
    assert '{"type":"integer"}' in messages[0].content and sampling.schema == {"type": "object"}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("named", "words"), [({"schema": {"not": {"type": "null"}}}, '"not"'), ({}, "has no schema")])
def test_a_schema_that_cannot_be_used_gets_400_before_any_search(fake, named, words, stream):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(fake, user("hi"), response_format={"type": "json_schema", "json_schema": named}, stream=stream)
    assert words in refusal.value.body["message"] and not fake.pipeline.calls


def test_a_grammar_is_leased_until_its_reply_ends(fake):
    schema, account = {"enum": list(range(2000))}, fake.pipeline.memory
    fake.parrot.speaking.clear()
    future = fake.pipeline.submit("7 ", schema=schema)
    until(lambda: fake.parrot.calls and not len(fake.pipeline.parts.running.lanes))
    assert account.taken["answering"] > grammar_bytes(schema)
    fake.parrot.speaking.set()
    assert future.result(60).parsed == 7
    until(lambda: not account.taken["answering"])


def test_a_class_has_the_last_word(fake):
    class Short(Leave):
        _check = field_validator("weeks")(lambda weeks: int("too long"))

    with pytest.raises(GeneratorError, match="too long"):
        fake.pipeline.ask('{"weeks": 2}', schema=Short)
    with pytest.raises(UsageError, match="pydantic"):
        fake.pipeline.ask("2", schema=int)
