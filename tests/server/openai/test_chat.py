"""The `openai` package is the oracle: its types come from OpenAI's specification, and are checked strictly."""

from pathlib import Path

import openai
import pytest
from openai.types import ErrorObject

from harness.client import until
from harness.servers import MODEL
from ragserve.records import Message

TOOLS = [{"type": "function", "function": {"name": "f"}}]


def connect(client, key="unused"):
    return openai.OpenAI(base_url=f"{client.url}/v1", api_key=key, max_retries=0, _strict_response_validation=True)


def user(content):
    return {"role": "user", "content": content}


def chat(client, *messages, model="ragserve", **parameters):
    return connect(client).chat.completions.create(model=model, messages=list(messages), **parameters)


def test_every_model_is_listed_and_the_generators_own_name_does_not_retrieve(fake):
    fake.call("PUT", "/documents/a.txt", "text")
    models = connect(fake).models
    assert [model.id for model in models.list()] == ["ragserve", "acme/tiny", "ragserve-sources"]
    assert models.retrieve("acme/tiny").id == "acme/tiny"
    assert [len(chat(fake, user("hi"), model=model).sources) for model in ("ragserve", "acme/tiny")] == [1, 0]


def test_a_remote_generator_is_listed_under_the_name_that_its_server_gives(fake):
    fake.pipeline.parts.running.model = "served"
    assert [model.id for model in connect(fake).models.list()] == ["ragserve", "served", "ragserve-sources"]


def test_parts_roles_and_sampling_reach_the_pipeline(fake):
    parts = [{"type": "text", "text": "one two"}, {"type": "text", "text": "three four"}]
    instructions = {"role": "developer", "content": "Be brief."}
    reply = chat(fake, instructions, user(parts), max_tokens=9, max_completion_tokens=2, seed=3, stop=["x"], top_p=0.5)
    (call,) = fake.pipeline.calls
    assert (call.question, call.history) == ("one two\nthree four", [Message("system", "Be brief.")])
    assert (call.settings.seed, call.settings.stop, call.settings.top_p) == (3, ("x",), 0.5)
    assert reply.choices[0].finish_reason == "length"
    assert (reply.usage.completion_tokens, reply.usage.total_tokens) == (2, 2 + reply.usage.prompt_tokens)


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ({"tools": TOOLS}, {}),
        ({"tools": TOOLS, "tool_choice": "none"}, {}),
        ({"max_tokens": 10**6}, {"max_tokens": 32_768}),
        ({"max_tokens": -1, "top_k": -1}, {}),
        ({"top_k": 0}, {}),
        ({"top_k": 40}, {}),
        ({"top_k": 8}, {"top_k": 8}),
        ({"top_k": 30}, {"top_k": 30}),
        ({"top_k": 40, "keep": 1}, {"top_k": 40, "keep": 1}),
        ({"min_p": 0.05, "frequency_penalty": 0.7}, {"min_p": 0.05, "frequency_penalty": 0.7}),
        ({"repeat_penalty": 1.1, "typical_p": 1}, {"repetition_penalty": 1.1}),
        ({"thinking": {"type": "disabled"}}, {"reasoning_effort": "none"}),
        ({"thinking": {"type": "enabled"}, "reasoning_effort": "low"}, {"reasoning_effort": "low"}),
        ({"chat_template_kwargs": {"enable_thinking": True}}, {"reasoning_effort": "medium"}),
        ({"reasoning": {"effort": "high"}}, {"reasoning_effort": "high"}),
        ({"think": False}, {"reasoning_effort": "none"}),
    ],
)
def test_requests_as_front_ends_send_them_are_answered(fake, sent, meant):
    assert chat(fake, user("hi"), extra_body=sent).choices[0].message.content == "hi"
    assert fake.pipeline.calls[0].settings.model_dump(exclude_unset=True) == meant


def test_earlier_calls_to_tools_are_left_out(fake):
    called = {"role": "assistant", "content": None, "tool_calls": [TOOLS[0] | {"id": "1"}]}
    result = {"role": "tool", "content": "9:00", "tool_call_id": "1"}
    chat(fake, user("Time?"), called, result, {"role": "assistant", "content": "Nine."}, user("hi"))
    assert fake.pipeline.calls[0].history == [Message("user", "Time?"), Message("assistant", "Nine.")]


def test_reasoning_has_its_own_field_and_only_when_there_is_some(fake):
    assert chat(fake, user("hi")).choices[0].message.model_extra == {}
    message = chat(fake, user("hi"), reasoning_effort="low").choices[0].message
    assert (message.reasoning_content, message.content) == ("Let me see.", "hi")
    deltas = [chunk.choices[0].delta for chunk in chat(fake, user("hi"), reasoning_effort="low", stream=True)]
    assert [delta.model_dump(exclude_none=True) for delta in deltas[1:3]] == [
        {"reasoning_content": "Let me see."},
        {"content": "hi"},
    ]


def test_a_top_p_of_zero_is_greedy(fake):
    chat(fake, user("hi"), top_p=0, temperature=1)
    assert fake.pipeline.calls[0].settings.temperature == 0


def test_usage_is_streamed_only_when_asked_for_in_a_last_chunk_without_choices(fake):
    assert all(chunk.choices and "usage" not in chunk.model_fields_set for chunk in chat(fake, user("a"), stream=True))
    *chunks, last = chat(fake, user("a b"), stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage.completion_tokens) == ([], 2)
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None, None, None, "stop"]
    assert all("usage" in chunk.model_fields_set and chunk.usage is None for chunk in chunks)
    assert {(chunk.id, chunk.created) for chunk in chunks} == {(last.id, last.created)}
    body = {"model": "ragserve", "messages": [user("a")], "stream": True}
    assert fake.post("/v1/chat/completions", body).text.endswith("\n\ndata: [DONE]\n\n")


def test_features_that_are_switched_off_are_no_reason_to_refuse(fake):
    off = {"n": 1, "frequency_penalty": 0.0, "tools": [], "logprobs": False, "response_format": {"type": "text"}}
    assert chat(fake, user("hi"), user="someone", temperature=None, **off).choices[0].message.content == "hi"


@pytest.mark.parametrize(
    ("parameters", "param"),
    [
        ({"n": 2}, "n"),
        ({"logprobs": True}, "logprobs"),
        ({"presence_penalty": 2.5}, "presence_penalty"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "g"}}}, "tool_choice"),
        ({"extra_body": {"top_k": -2}}, "top_k"),
        ({"extra_body": {"mirostat": 2}}, "mirostat"),
        ({"reasoning_effort": "great"}, "reasoning_effort"),
        ({"messages": [user(None)]}, "messages"),
        ({"response_format": {"type": "xml"}}, "response_format.type"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"temperature": 3}, "temperature"),
        ({"messages": []}, "messages"),
        ({"messages": [user("a"), {"role": "assistant", "content": "b"}]}, "messages"),
        ({"messages": [{"role": "tool", "content": "b", "tool_call_id": "1"}]}, "messages"),
        ({"messages": [user([{"type": "image_url", "image_url": {"url": "data:,"}}])]}, "messages.0.content"),
    ],
)
def test_what_cannot_be_honoured_gets_400_naming_the_parameter(fake, parameters, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        connect(fake).chat.completions.create(**{"model": "ragserve", "messages": [user("hi")]} | parameters)
    error = ErrorObject.model_validate(refusal.value.body)
    assert (error.type, error.param) == ("invalid_request_error", param)


def test_each_refusal_raises_the_clients_own_error(start):
    client = start(api_key="right", max_requests=1)
    with pytest.raises(openai.AuthenticationError):
        connect(client, "wrong").models.list()
    create = connect(client, "right").chat.completions.create
    with pytest.raises(openai.NotFoundError, match="use ragserve or acme/tiny") as refusal:
        create(model="gpt-4o", messages=[user("hi")])
    assert refusal.value.code == "model_not_found"
    client.parrot.speaking.clear()
    with create(model="ragserve", messages=[user("a b")], stream=True), pytest.raises(openai.RateLimitError):
        create(model="ragserve", messages=[user("hi")])
    until(client.pipeline.calls[0].future.cancelled)


def test_a_failure_in_mid_stream_raises_in_the_client(fake):
    fake.parrot.speaking.clear()
    stream = chat(fake, user("a b"), stream=True)
    until(lambda: fake.parrot.futures)
    fake.parrot.fail("the weights are gone")
    with pytest.raises(openai.APIError, match="the weights are gone"):
        list(stream)


def test_the_real_pipeline_gives_one_answer_streamed_or_not(real):
    request = {"model": "ragserve", "messages": [user("How long is parental leave?")], "extra_body": {"keep": 1}}
    whole = connect(real).chat.completions.create(**request)
    with connect(real).chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        streamed = stream.until_done().current_completion_snapshot
    assert "16 weeks" in whole.choices[0].message.content
    assert Path(whole.sources[0]["source"]).name == "leave.md"
    assert streamed.choices[0].message.content == whole.choices[0].message.content
    assert (streamed.usage, streamed.sources) == (whole.usage, whole.sources)


@pytest.mark.parametrize(("subject", "document"), [("Model 3", "model-3.md"), ("bicycle", "bicycle.md")])
def test_a_real_follow_up_retrieves_with_the_conversations_subject(real, subject, document):
    opening = user(f"Tyre price for the {subject}?")
    reply = chat(real, opening, max_tokens=2).choices[0].message
    follow_up = chat(real, opening, reply, user("What about a service?"), max_tokens=2)
    assert Path(follow_up.sources[0]["source"]).name == document


def test_the_real_generators_own_name_is_plain_chat(real):
    first, *rest = chat(real, user("What is the capital of France?"), model=MODEL, stream=True)
    assert (first.choices[0].delta.role, first.sources) == ("assistant", [])
    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in rest)


@pytest.mark.parametrize("stream", [False, True])
def test_a_question_past_the_real_context_window_gets_400(real, stream):
    with pytest.raises(openai.BadRequestError, match="max_context"):
        chat(real, user("leave " * 2000), stream=stream)
