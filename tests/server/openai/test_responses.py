"""The `openai` package is the oracle, and checks each body and event strictly."""

import openai
import pytest

from harness.client import until
from ragserve.records import Message
from tests.server.openai.test_chat import connect, user
from tests.server.openai.test_structured import QUESTION, Leave

FUNCTION = {"type": "function", "name": "Leave", "parameters": Leave.model_json_schema(), "strict": True}


def respond(client, input, **parameters):
    return connect(client).responses.create(model="ragserve", input=input, **parameters)


def test_the_real_pipeline_cites_its_sources_and_fills_a_class(real):
    whole = respond(real, QUESTION)
    [cited, *_] = whole.output[0].content[0].annotations
    assert "16 weeks" in whole.output_text and cited.filename.endswith("leave.md")
    assert "16 weeks" in real.get(f"/documents/{cited.file_id}").text
    request = {"model": "ragserve", "input": QUESTION, "text_format": Leave}
    with connect(real).responses.stream(**request) as stream:
        assert stream.get_final_response().output_parsed == Leave(weeks=16)
    parsed = connect(real).responses.parse(**request)
    assert (parsed.output_parsed, parsed.text.format.name) == (Leave(weeks=16), "Leave")  # LangChain reads the format.


def test_events_build_the_same_response_as_comes_whole(fake):
    fake.call("PUT", "/documents/a.txt", "text")
    with connect(fake).responses.stream(model="ragserve", input="a b", reasoning={"effort": "low"}) as stream:
        events, streamed = list(stream), stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.delta for event in events if event.type == "response.output_text.delta"] == ["a", " b"]
    assert [event.item.id for event in events if event.type == "response.output_item.done"] == [
        item.id for item in streamed.output
    ]
    for response in (streamed, respond(fake, "a b", reasoning={"effort": "low"})):
        assert (response.output[0].content[0].text, response.output_text) == ("Let me see.", "a b")
        assert (len(response.output[1].content[0].annotations), response.usage.output_tokens) == (1, 2)


def test_instructions_and_earlier_output_reach_the_pipeline(fake):
    first = respond(fake, "one", reasoning={"effort": "low"})
    second = respond(
        fake,
        [user("one"), *first.output, user([{"type": "input_text", "text": "two three"}])],
        instructions="Be brief.",
        max_output_tokens=1,
        store=False,
    )
    history = [Message("system", "Be brief."), Message("user", "one"), Message("assistant", "one")]
    assert (fake.pipeline.calls[1].history, second.output_text) == (history, "two")
    assert (second.status, second.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_a_function_is_called_and_its_result_is_answered_from(fake):
    asked = {"input": '{"weeks": 2}', "tools": [FUNCTION], "tool_choice": {"type": "function", "name": "Leave"}}
    with connect(fake).responses.stream(model="ragserve", **asked) as stream:
        [call] = stream.get_final_response().output
    [whole] = respond(fake, **asked).output
    assert (call.name, call.arguments) == (whole.name, whole.arguments) == ("Leave", '{"weeks": 2}')
    result = {"type": "function_call_output", "call_id": whole.call_id, "output": "booked"}
    assert "Its result: booked" in respond(fake, [user("Book it"), whole, result]).output_text


@pytest.mark.parametrize(
    ("parameters", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"store": True}, "store"),
        ({"background": True}, "background"),
        ({"prompt": {"id": "1"}}, "prompt"),
        ({"input": [{"type": "item_reference", "id": "1"}, user("hi")]}, "input.0"),
        ({"tools": [{"type": "file_search", "vector_store_ids": ["1"]}]}, "tools.0.type"),
        ({"input": [user([{"type": "input_image", "image_url": "data:,"}])]}, "input.0.content"),
        ({"input": [user("hi")] * 202}, "input"),
        ({"input": "a" * 100_001}, "input.0.content"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
    ],
)
def test_what_needs_stored_state_or_is_past_a_limit_is_refused_by_name(fake, parameters, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        respond(fake, **{"input": "hi"} | parameters)
    assert refusal.value.param == param


def test_a_stream_holds_a_place_until_its_client_leaves_and_tells_of_a_failure(start):
    client = start(max_requests=1)
    client.parrot.speaking.clear()
    with respond(client, "a b", stream=True):
        assert client.post("/v1/responses", {"model": "ragserve", "input": "hi"}).status == 429
        assert client.post("/v1/rerank", {"query": "q", "documents": ["a"]}).status == 429
    until(lambda: client.pipeline.calls[0].future.cancelled() and not client.get("/status").json["in_flight"])
    stream = respond(client, "a b", stream=True)
    until(lambda: len(client.parrot.futures) == 2)
    client.parrot.fail("the weights are gone")
    last = list(stream)[-1]
    assert (last.type, last.response.error.message) == ("response.failed", "the weights are gone")
