"""Ollama's store and headers, as written here. `tests/models/test_real_ollama.py` has a real Ollama write them."""

import hashlib
import json

import pytest

from ragserve.errors import ModelError
from ragserve.models.source import chat_format
from ragserve.records import no_progress
from ragserve.weights.fetching import open_checkpoint
from ragserve.weights.ollama import as_llama_cpp
from tests.tiny_gguf import TOKENS, plain_llama, write_gguf
from tests.weights.go_templates import CHAT, RENDERED


@pytest.fixture(scope="module")
def blobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    model, changes = plain_llama(folder), {"templated": {}, "bare": {"tokenizer.chat_template": None}}
    return {name: write_gguf(folder / name, model, metadata=own).read_bytes() for name, own in changes.items()}


@pytest.fixture
def pull(write, tmp_path, monkeypatch, blobs):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))

    def layer(kind, content):
        content = content if isinstance(content, bytes) else content.encode()
        digest = hashlib.sha256(content).hexdigest()
        write(f"blobs/sha256-{digest}", content)
        return {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}

    def pull(path="registry.ollama.ai/library/tiny/latest", config="{}", model="templated", **others):
        layers = [layer(kind, content) for kind, content in ({"model": blobs.get(model)} | others).items() if content]
        return write(f"manifests/{path}", json.dumps({"config": layer("config", config), "layers": layers}))

    return pull


def chat_of(name):
    return chat_format(open_checkpoint(name, no_progress))


def prompt_of(name, effort="none"):
    chat = chat_of(name)
    return chat.backend.decode(chat.encode(CHAT, effort)[1:], skip_special_tokens=False)


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("tiny", "registry.ollama.ai/library/tiny/latest"),
        ("Tiny:1B", "registry.ollama.ai/library/tiny/1b"),
        ("ann/tiny:latest", "registry.ollama.ai/ann/tiny/latest"),
        ("hf.co/acme/Tiny-GGUF:Q4_K_M", "hf.co/acme/Tiny-GGUF/Q4_K_M"),
    ],
)
def test_a_model_is_found_by_the_name_that_ollama_lists(pull, name, path):
    pull("registry.ollama.ai/library/tiny/2b", template="other")
    pull(path, template="{{ .System }}found")
    assert prompt_of(f"ollama:{name}").endswith("found")


@pytest.mark.parametrize("template", RENDERED, ids=range(len(RENDERED)))
def test_its_template_gives_ollamas_prompt(pull, template):
    pull(template=template)
    assert prompt_of("ollama:tiny") == RENDERED[template]


def test_a_template_is_told_whether_to_think(pull):
    pull(
        template="{{ range .Messages }}{{ end }}{{ .System }}{{ if .IsThinkSet }}{{ .Think }}{{ .ThinkLevel }}{{ end }}"
    )
    assert [prompt_of("ollama:tiny", effort)[9:] for effort in ("none", "high")] == ["False", "Truehigh"]


@pytest.mark.parametrize(
    "options", [{}, {"template": "{{ .Prompt }}"}, {"template": "x", "config": '{"renderer":"y"}'}]
)
def test_without_a_template_of_its_own_it_has_its_files(pull, options):
    pull(**options)
    assert prompt_of("ollama:tiny").startswith("<|im_start|>system\nBe brief.")


def test_its_stop_strings_end_an_answer(pull):
    pull(params='{"stop": ["<|im_start|>", "User:"]}')
    chat = chat_of("ollama:tiny")
    assert TOKENS.index("<|im_start|>") in chat.end_tokens and chat.stop == ("User:",)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"path": "registry.ollama.ai/library/tiny/1b"}, "has no tiny in .*, but tiny:1b; run `ollama pull tiny`"),
        ({"adapter": "x"}, "has an adapter; give Ollama's address"),
        ({"model": None}, "cloud or MLX model"),
        ({"model": "bare", "config": '{"renderer": "novel"}'}, "only Ollama can write novel's prompts"),
        ({"params": "{"}, "cannot read ollama:tiny .*pull it again"),
        ({"template": '{{ define "x" }}{{ end }}'}, "chat template is broken"),
    ],
)
def test_what_cannot_run_is_refused_with_its_cause_and_cure(pull, options, message):
    pull(**options)
    with pytest.raises(ModelError, match=message):
        chat_of("ollama:tiny")


@pytest.mark.parametrize(
    ("stored", "changed"),
    [
        (
            {"general.architecture": "llama", "tokenizer.ggml.tokens": [""] * 128_009 + ["<|eot_id|>"]},
            {"tokenizer.ggml.pre": "llama-bpe"},
        ),
        (
            {"general.architecture": "gptoss", "gptoss.block_count": 24, "tokenizer.ggml.pre": "default"},
            {"general.architecture": "gpt-oss", "gpt-oss.block_count": 24, "gpt-oss.rope.scaling.type": "yarn"}
            | {"tokenizer.ggml.pre": "gpt-4o"},
        ),
        (
            {"general.architecture": "mistral3", "mistral3.rope.scaling_beta": 0.1},
            {"mistral3.attention.temperature_scale": 0.1, "tokenizer.ggml.pre": "tekken"},
        ),
        ({"general.architecture": "gemma3", "gemma3.block_count": 34, "tokenizer.chat_template": "own"}, {}),
    ],
)
def test_the_headers_of_its_older_library_are_mended_as_ollama_mends_them(stored, changed):
    assert as_llama_cpp(stored) == stored | changed
