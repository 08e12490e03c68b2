import os
from pathlib import Path

import pytest

from ragserve.errors import ModelError, UsageError
from ragserve.models.chat import ChatFormat
from ragserve.models.vocabulary import gguf_vocabulary
from ragserve.records import Message
from ragserve.weights.headers import read_gguf
from tests.models.thinkers import ANSWER, CHANNELS, FINAL, GEMMA, OPENED, TAGGED, THOUGHT, chat_for, parsed

TREE = Path(os.environ.get("LLAMA_CPP", ""))
needs_tree = pytest.mark.skipif("LLAMA_CPP" not in os.environ, reason="LLAMA_CPP does not name llama.cpp's source tree")

TURNS = [Message("system", "Be brief."), Message("user", "One?"), Message("assistant", "Two."), Message("user", "Six?")]
SAID = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
# A template, what the model writes with reasoning on, and what it writes with reasoning off.
KINDS = {
    "model opens": (SAID + "{{ '' if enable_thinking else '<think></think>' }}", TAGGED, ANSWER),
    "template opens": (SAID + "<think>\n{{ '' if enable_thinking else '</think>' }}", OPENED, ANSWER),
    "cannot be off": (SAID + "<think>", OPENED, OPENED),
    "gemma": (SAID + "{{ '' if enable_thinking else '<|channel>thought\n<channel|>' }}", GEMMA, ANSWER),
    "channels": ("{# <|channel|> #}Effort {{ reasoning_effort }}" + SAID + "<|start|>assistant", CHANNELS, FINAL),
}


def assert_parses(chat, written_on, written_off):
    for effort, written in (("high", written_on), ("none", written_off)):
        prompt = chat.encode(TURNS, effort)
        assert all(chat.backend.decode(prompt).count(turn.content) == 1 for turn in TURNS)
        assert parsed(chat, prompt, written) == (THOUGHT if THOUGHT in written else "", ANSWER)


@pytest.mark.parametrize("markers", ["special", "added", "spelt"])
@pytest.mark.parametrize("kind", KINDS)
def test_reasoning_comes_apart_from_the_answer(kind, markers):
    template, *written = KINDS[kind]
    assert_parses(chat_for(template, markers), *written)


@pytest.mark.parametrize("markers", ["special", "spelt"])
@pytest.mark.parametrize(
    ("template", "begun"),
    [
        (KINDS["model opens"][0], "<think>\n"),
        (KINDS["gemma"][0], "<|channel>thought\n"),
        (KINDS["template opens"][0], ""),
        (KINDS["channels"][0], ""),
        (SAID + "<think></think>", ""),
        (SAID + "{# <think> #}", ""),
    ],
)
def test_reasoning_that_is_asked_for_is_begun_where_the_model_could_skip_it(template, begun, markers):
    chat = chat_for(template, markers)
    assert chat.prompt(TURNS, "low") == chat.encode(TURNS, "low") + chat.backend.encode(begun).ids
    assert chat.prompt(TURNS, "none") == chat.encode(TURNS)


@pytest.mark.parametrize("kind", KINDS)
def test_a_reply_cut_off_anywhere_never_gives_reasoning_as_the_answer(kind):
    template, written, _ = KINDS[kind]
    chat = chat_for(template)
    prompt, tokens = chat.encode(TURNS, "low"), chat.backend.encode(written).ids
    for end in range(len(tokens)):
        _, answer = parsed(chat, prompt, chat.backend.decode(tokens[:end], skip_special_tokens=False))
        assert ANSWER.startswith(answer)


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("<|channel>thought\n<channel|>Yes", ("", "Yes")),
        ("</think>\nYes", ("", "Yes")),
        ("<think>a</think><think>b</think>Yes", ("a\nb", "Yes")),
        ("[1] says that <think> is a tag", ("", "[1] says that <think> is a tag")),
        ("<thi", ("", "<thi")),
        ("<think>STOP</think>Yes STOP no", ("STOP", "Yes ")),
        ("<|channel|>commentary<|message|>a<|end|><|start|>assistant" + FINAL, ("a", ANSWER)),
        ("<|channel|>final <|constrain|>json<|message|>{}", ("", "{}")),
    ],
)
def test_unusual_replies(written, expected):
    assert parsed(chat_for(SAID, "added"), [], written, ["STOP"]) == expected


def test_a_special_marker_inside_the_answer_is_dropped():
    assert parsed(chat_for(SAID), [], "Yes<|end|>") == ("", "Yes")


def test_channels_cannot_be_switched_off_so_they_get_the_least_effort():
    chat = chat_for(KINDS["channels"][0])
    for effort, level in {"none": "low", "minimal": "low", "medium": "medium", "xhigh": "high"}.items():
        assert chat.backend.decode(chat.encode(TURNS, effort)).startswith(f"Effort {level}")


@pytest.mark.parametrize(
    "template",
    ["{{ 1 // 0 }}", "{{ tools | length }}", "{{ absent.name }}", "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}"],
)
def test_any_failure_of_a_template_is_named_as_the_models(template):
    with pytest.raises(ModelError, match=r"chat template fails \(\w+Error.*choose another model"):
        chat_for(template).encode(TURNS)


def test_a_template_that_refuses_gives_its_own_reason():
    with pytest.raises(UsageError, match="refuses this conversation: only images"):
        chat_for("{{ raise_exception('only images') }}").encode(TURNS)


@needs_tree
@pytest.mark.parametrize(
    ("name", "written_on", "written_off"),
    [
        ("Qwen-Qwen3-0.6B", TAGGED, ANSWER),
        ("Qwen3.5-4B", OPENED, ANSWER),
        ("openai-gpt-oss-120b", CHANNELS, CHANNELS),
        ("google-gemma-4-31B-it", GEMMA, ANSWER),
        ("LFM2-8B-A1B", ANSWER, ANSWER),
        ("LFM2.5-8B-A1B", TAGGED, TAGGED),
        ("HuggingFaceTB-SmolLM3-3B", TAGGED, ANSWER),
        ("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", OPENED, OPENED),
        ("mistralai-Ministral-3-14B-Reasoning-2512", f"[THINK]{THOUGHT}[/THINK]{ANSWER}", ANSWER),
        ("ibm-granite-granite-4.0", ANSWER, ANSWER),
    ],
)
def test_real_templates_render_and_parse(name, written_on, written_off):
    assert_parses(chat_for((TREE / f"models/templates/{name}.jinja").read_text("utf-8")), written_on, written_off)


@needs_tree
def test_gemmas_real_vocabulary_parses():
    template = (TREE / "models/templates/google-gemma-4-31B-it.jinja").read_text("utf-8")
    metadata = {**read_gguf(TREE / "models/ggml-vocab-gemma-4.gguf").metadata, "tokenizer.chat_template": template}
    assert_parses(ChatFormat(gguf_vocabulary(metadata, "gemma")), GEMMA, ANSWER)


@needs_tree
def test_every_real_template_renders_or_gives_a_clear_error():
    paths, rendered = list((TREE / "models/templates").glob("*.jinja")), 0
    for path in paths:
        try:
            rendered += bool(chat_for(path.read_text("utf-8"), "spelt").encode(TURNS))
        except (ModelError, UsageError) as error:
            assert "chat template" in str(error)
    assert rendered > 0.8 * len(paths)  # The rest are for speech, translation or tools alone.


def test_in_a_gguf_the_end_of_a_channel_does_not_end_the_reply():
    def end_tokens(*markers):
        values = {"model": "gpt2", "tokens": ["a", *markers], "merges": [], "token_type": [1] + [3] * len(markers)}
        return gguf_vocabulary({f"tokenizer.ggml.{key}": value for key, value in values.items()}, "model").end_tokens

    assert (end_tokens("<|end|>"), end_tokens("<|end|>", "<|return|>", "<|call|>")) == ({1}, {2, 3})
