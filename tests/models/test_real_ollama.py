"""Models that a real Ollama has converted, and what it makes of them. `make llama-cpp` installs it."""

import json
import os
import subprocess
import time
import urllib.request
from contextlib import suppress
from dataclasses import asdict

import pytest
import torch
from safetensors.torch import load_file, save_file

from harness.servers import free_port
from ragserve.device.cpu import CpuDevice
from ragserve.models.source import chat_format
from ragserve.records import no_progress
from ragserve.weights.fetching import open_checkpoint
from tests import tiny
from tests.models.test_llama_cpp import TREE, add_tokenizer, assert_like_transformers
from tests.tiny_gguf import TOKENS, plain_llama, write_gguf
from tests.weights.go_templates import CHAT, RENDERED

PROGRAM = TREE / "ollama/bin/ollama"
pytestmark = pytest.mark.skipif(not PROGRAM.exists(), reason="`make llama-cpp` has not been run")

# Ollama knows Gemma 3 4B by its 34 layers, and leaves its constants out of the file.
_GEMMA3 = {"num_hidden_layers": 34, "num_attention_heads": 8, "num_key_value_heads": 4, "layer_types": None}
_GEMMA3["query_pre_attn_scalar"] = 16
_GEMMA3["rope_parameters"] = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
CONVERTED = {"gemma3": _GEMMA3, "gemma4": {}, "mistral3": {}, "qwen3_5": {}, "qwen3_vl": {}}


class Ollama:
    def __init__(self, home):
        self.home, self.host = home, f"127.0.0.1:{free_port()}"
        self.environment = os.environ | {"HOME": str(home), "OLLAMA_HOST": self.host, "OLLAMA_NO_CLOUD": "1"}

    def create(self, name, source, *lines):
        (self.home / "Modelfile").write_text("\n".join([f"FROM {source}", *lines]), encoding="utf-8")
        command = [PROGRAM, "create", name, "-f", self.home / "Modelfile"]
        done = subprocess.run(command, env=self.environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-500:]
        return f"ollama:{name}"

    def ask(self, path, body=None):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self.host}/api/{path}", body and json.dumps(body).encode(), 120) as response:
            return json.load(response)

    def chat(self, name, **options):
        settings = {"temperature": 0, "repeat_penalty": 1, "num_predict": 12, "num_thread": 1}
        body = {"model": name, "messages": list(map(asdict, CHAT)), "stream": False, "options": settings}
        return self.ask("chat", body | options)


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OLLAMA_MODELS", str(tmp_path_factory.mktemp("models")))
        own = Ollama(tmp_path_factory.mktemp("home"))
        with subprocess.Popen([PROGRAM, "serve"], env=own.environment) as server:
            try:
                for _ in range(600):
                    with suppress(OSError):
                        if own.ask("version"):
                            break
                    time.sleep(0.1)
                yield own
            finally:
                server.terminate()


def test_templates_give_the_same_prompt_and_the_same_greedy_text(ollama, tmp_path):
    model = plain_llama(tmp_path, vocab_size=len(TOKENS))
    model.lm_head.weight.data[[not (token.isascii() and token.isalnum()) for token in TOKENS]] = 0  # No stray bytes.
    path = write_gguf(tmp_path / "tiny.gguf", model)
    for template, rendered in RENDERED.items():
        name = ollama.create("tiny", path, f'TEMPLATE """{template}"""')
        assert ollama.chat("tiny", _debug_render_only=True)["_debug_info"]["rendered_template"] == rendered
    chat = chat_format(open_checkpoint(name, no_progress))
    with tiny.rig(name, CpuDevice(exact=True), "r") as rig:
        [tokens] = rig.generate([chat.encode(CHAT)], 12)
    assert chat.backend.decode(tokens) == ollama.chat("tiny")["message"]["content"] != ""


def as_published(folder, name):
    """Ollama knows only the layouts in which these models were published."""
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    old, new = ("vision_tower.", "vision_tower.vision_model.") if name == "gemma3" else ("", "")
    if name == "gemma4":
        config |= {"head_dim": 8, "global_head_dim": 16}
    elif name == "qwen3_vl":
        config["text_config"]["rope_theta"] = 100.0
    if "text_config" not in config:
        old, new, whole = "model.", "model.language_model.", config["architectures"][0]
        config = {"architectures": [whole.replace("CausalLM", "ConditionalGeneration")], "text_config": config}
    save_file({key.replace(old, new): own.clone() for key, own in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text("{}")


@pytest.mark.parametrize("name", CONVERTED)
def test_what_ollama_converted_gives_transformers_logits(ollama, tmp_path, name):
    byte_level = not name.startswith("gemma")
    theirs = tiny.write_model(
        tmp_path, name, torch.float16, **CONVERTED[name], **({"vocab_size": 49_152} if byte_level else {})
    )
    add_tokenizer(tmp_path, byte_level)
    as_published(tmp_path, name)
    assert_like_transformers(theirs, ollama.create(name, tmp_path), 2e-2)
