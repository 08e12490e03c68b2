"""Files that llama.cpp wrote. LLAMA_CPP names its source tree, with its programs in build/bin."""

import io
import json
import os
import random
import re
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders
from tokenizers.models import BPE
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

from harness.servers import Child, free_port
from ragserve.device.cpu import CpuDevice
from ragserve.generation.remote import RemoteGenerator
from ragserve.models.chat import ChatFormat
from ragserve.models.source import chat_format
from ragserve.models.vocabulary import Vocabulary, gguf_vocabulary
from ragserve.records import Message, no_progress
from ragserve.weights.fetching import open_checkpoint
from ragserve.weights.headers import read_gguf
from ragserve.weights.ollama import as_llama_cpp
from tests import tiny
from tests.tiny_gguf import TOKENS, WIDE, plain_llama, write_gguf
from tests.weights.go_templates import CHAT

TREE = Path(os.environ.get("LLAMA_CPP", ""))
CONVERTER = """
import json, os, runpy, sys
script = sys.argv[1]
sys.path.insert(0, os.path.dirname(script))
for line in sys.stdin:
    sys.argv = [script, "--outtype", "f32", *json.loads(line)]
    runpy.run_path(script, run_name="__main__")
    print("converted", flush=True)
"""
SEPARATOR = "\n__ggml_vocab_test__\n"
pytestmark = pytest.mark.skipif("LLAMA_CPP" not in os.environ, reason="`make llama-cpp` has not been run")

_GEMMA3 = {"query_pre_attn_scalar": 16, "num_hidden_layers": 7, "layer_types": None}
_GEMMA3["rope_parameters"] = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
# The converter drops these features, so no reader could find them.
WITHIN_GGUF = {
    "mistral": {"sliding_window": None},
    "qwen2": {"use_sliding_window": False, "layer_types": None},
    "gemma2": {"query_pre_attn_scalar": 16},
    "gemma3": _GEMMA3,
    "gemma3_text": _GEMMA3,
    "smollm3": {"no_rope_layer_interval": 4, "num_hidden_layers": 5},
    "gpt2": {"scale_attn_by_inverse_layer_idx": False, "n_ctx": 256},
    "qwen3_moe": {"norm_topk_prob": True, "mlp_only_layers": []},
    "gpt_oss": {"layer_types": None},
    "lfm2": {"conv_bias": False},
    "lfm2_moe": {"routed_scaling_factor": 1.0},
}
# It refuses some tiny shapes.
RUN_BY_LLAMA_CPP = ("llama", "mistral3", "qwen3", "gemma3", "granitemoe", "gpt_oss", "lfm2_moe")
BYTE_LEVEL = ("gpt2", "olmo2", "granitemoe", "qwen3_moe", "gpt_oss", "qwen3_5", "qwen3_5_moe", "lfm2", "lfm2_moe")


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]


def add_tokenizer(folder, byte_level):
    if "gemma4" in (folder / "config.json").read_text():  # Its converter reads only tokenizer.json.
        pieces = ["<pad>", "<eos>", "<bos>", *"▁etaoinshr", "te", *(f"<0x{byte:02X}>" for byte in range(256))]
        pieces += [f"<unused{number}>" for number in range(len(pieces), tiny.VOCABULARY)]
        tokenizer = Tokenizer(BPE({piece: at for at, piece in enumerate(pieces)}, [("t", "e")], byte_fallback=True))
        tokenizer.decoder = decoders.Sequence([decoders.ByteFallback()])
        PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<bos>", eos_token="<eos>").save_pretrained(
            folder
        )
        return
    if byte_level:
        source = open_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct", no_progress).folder
        for file in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(source / file, folder)
        return
    rng, model = random.Random(0), io.BytesIO()
    lines = ("".join(rng.choices("etaoin shr", k=80)) for _ in range(300))
    options = {"vocab_size": tiny.VOCABULARY, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2}
    pytest.importorskip("sentencepiece").SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=model, **options
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())


def add_guessing_layer(folder):
    """Qwen3.5 is published with one more layer, which guesses further tokens. It must be passed over."""
    tensors, prefix = load_file(folder / "model.safetensors"), "model.layers.1."
    added = {f"mtp.layers.0.{name.removeprefix(prefix)}": t for name, t in tensors.items() if name.startswith(prefix)}
    added |= {"mtp.fc.weight": torch.ones(32, 64), "mtp.norm.weight": torch.ones(32)}
    config = json.loads((folder / "config.json").read_text())  # Its type would force Qwen's tokenizer.
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "qwen3_5_text"}))
    save_file({name: tensor.clone() for name, tensor in (tensors | added).items()}, folder / "model.safetensors")


@pytest.fixture(scope="module")
def converter():
    """Converts a folder. One process does them all, since the converter takes seconds to import."""
    command = [sys.executable, "-c", CONVERTER, TREE / "convert_hf_to_gguf.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def convert(folder, *flags):
            path = folder / f"model{''.join(flags)}.gguf"
            print(json.dumps([str(folder), "--outfile", str(path), *flags]), file=process.stdin, flush=True)
            assert "converted\n" in process.stdout, "the converter failed"
            return path

        yield convert


@pytest.fixture(scope="module", params=tiny.MODELS)
def converted(request, tmp_path_factory, converter):
    """transformers' form of a tiny model, and its GGUF file."""
    name, folder = request.param, tmp_path_factory.mktemp(request.param)
    changes = WITHIN_GGUF.get(name, {}) | ({"vocab_size": 49_152} if name in BYTE_LEVEL else {})
    theirs = tiny.write_model(folder, name, **changes)
    add_tokenizer(folder, byte_level="vocab_size" in changes)
    if name.startswith("qwen3_5"):
        add_guessing_layer(folder)
    return theirs, converter(folder)


def distance_from_llama_cpp(path):
    """Both round activations to 8 bits, each in its own way, which moves these logits by up to 4%."""
    options = ["-t", 1, "--save-logits", "--logits-output-dir", path.parent]
    run(TREE / "build/bin/llama-debug", "-m", path, "-p", "the tea is in the tin near the shore", *options)
    tokens = np.fromfile(path.with_name("llamacpp-model-tokens.bin"), np.int32).tolist()
    theirs = np.fromfile(path.with_name("llamacpp-model.bin"), np.float32)
    with tiny.rig(path, CpuDevice(exact=True), "r") as rig:
        rig.record_logits()
        sequence = rig.submit(tokens, 1)
        rig.drain()
    return np.linalg.norm(rig.logits[sequence, 0].numpy() - theirs) / np.linalg.norm(theirs)


@pytest.mark.parametrize("converted", RUN_BY_LLAMA_CPP, indirect=True)
def test_a_file_that_llama_cpp_quantised_gives_llama_cpps_logits(converted, tmp_path):
    run(TREE / "build/bin/llama-quantize", "--pure", converted[1], tmp_path / "model.gguf", "Q4_0", 1)
    assert distance_from_llama_cpp(tmp_path / "model.gguf") < 0.1


@pytest.mark.parametrize("kind", ["IQ2_XS", "IQ3_S"])
def test_a_file_of_codebook_types_gives_llama_cpps_logits(converter, tmp_path, kind):
    model = tiny.write_model(tmp_path / "original", "llama", **WIDE)
    for parameter in (own for own in model.parameters() if own.dim() == 2):
        parameter.data /= 4  # So wide a model would otherwise blow up every rounding.
    model.save_pretrained(tmp_path / "original")
    add_tokenizer(tmp_path / "original", byte_level=False)
    plain, path, matrix = converter(tmp_path / "original"), tmp_path / "model.gguf", tmp_path / "imatrix.gguf"
    (text := tmp_path / "text").write_text("the tea is near " * 40)
    run(TREE / "build/bin/llama-imatrix", "-m", plain, "-f", text, "-c", 32, "-t", 1, "-o", matrix)
    run(TREE / "build/bin/llama-quantize", "--imatrix", matrix, plain, path, kind, 1)
    assert read_gguf(path).tensors["blk.1.ffn_up.weight"].format.name == kind
    assert distance_from_llama_cpp(path) < 0.05


@pytest.mark.parametrize("converted", ["qwen2", "qwen3_5", "gemma4"], indirect=True)
def test_a_file_with_fused_projections_gives_transformers_logits(converted, converter):
    path = converter(converted[1].parent, "--fuse-qkv")
    assert "blk.1.attn_qkv.weight" in read_gguf(path).tensors
    assert_like_transformers(converted[0], path, 2e-4)


def test_a_converted_checkpoint_gives_transformers_logits(converted):
    assert_like_transformers(*converted, 2e-4)


def test_qwen3_vl_with_experts_gives_transformers_logits(converter, tmp_path):
    text = tiny.write_model(tmp_path / "text", "qwen3_vl").config.to_dict()
    text["text_config"] |= {
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 48,
        "vocab_size": 49_152,
    }
    parts = {key: text[key] | {"model_type": f"qwen3_vl_moe_{key[:-7]}"} for key in ("text_config", "vision_config")}
    theirs = AutoModelForImageTextToText.from_config(AutoConfig.for_model("qwen3_vl_moe", **parts)).eval()
    for parameter in theirs.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    theirs.save_pretrained(tmp_path)
    stored = load_file(tmp_path / "model.safetensors").items()  # It was published with its experts transposed.
    save_file({key: (t.mT if ".experts." in key else t).contiguous() for key, t in stored}, tmp_path / "published")
    (tmp_path / "published").replace(tmp_path / "model.safetensors")
    add_tokenizer(tmp_path, byte_level=True)
    assert_like_transformers(theirs, converter(tmp_path), 2e-4)


def assert_like_transformers(theirs, path, tolerance):
    chat = chat_format(open_checkpoint(str(path), no_progress))
    assert "tea" in chat.backend.decode(chat.encode([Message("user", "tea")]))
    with tiny.rig(path, CpuDevice(exact=True), "rd") as rig:
        rig.record_logits()
        sequences = [rig.submit(tiny.prompt(length), 4) for length in (70, 30, 11)]
        rig.drain()
    for sequence in sequences:
        ours = torch.stack([rig.logits[sequence, step] for step in range(4)])
        expected = tiny.reference(theirs, sequence.tokens[: sequence.prompt_tokens], 4)[1]
        torch.testing.assert_close(ours, expected, atol=tolerance, rtol=0)


def test_the_window_of_a_model_that_its_router_has_not_started_is_known(tmp_path):
    write_gguf(tmp_path / "tiny.gguf", plain_llama(tmp_path / "original", vocab_size=len(TOKENS)))
    port, log = free_port(), tmp_path / "log"
    options = ["--models-dir", tmp_path, "--port", port, "-c", 256, "-np", 1, "-t", 1, "--offline"]
    command = list(map(str, [TREE / "build/bin/llama-server", *options]))
    with log.open("wb") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            (child := Child(process, port, log)).wait_until_healthy()
            with closing(RemoteGenerator.connect(child.url, None, "tiny", 8192)) as generator:
                assert generator.max_context == 256
        finally:
            process.terminate()


@pytest.mark.parametrize(
    "name",
    [
        "llama-bpe",
        "llama-spm",
        "phi-3",
        "qwen2",
        "qwen35",
        "gemma-4",
        "gpt-2",
        "mpt",
        "refact",
        "starcoder",
        "command-r",
        "deepseek-coder",
    ],
)
def test_real_vocabularies_give_the_expected_ids(name):
    path = TREE / f"models/ggml-vocab-{name}.gguf"
    tokenizer = gguf_vocabulary(read_gguf(path).metadata, name).tokenizer
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    expected = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
    assert len(texts) > 40 and [tokenizer.encode(text).ids for text in texts] == expected


def test_gemma_4_stops_at_the_tokens_at_which_llama_cpp_does():
    path = TREE / "models/ggml-vocab-gemma-4.gguf"
    command = [TREE / "build/bin/llama-tokenize", "-m", path, "-p", "a"]
    listed = re.findall(r"EOG token += (\d+)", subprocess.run(command, capture_output=True, text=True).stderr)
    assert gguf_vocabulary(read_gguf(path).metadata, "gemma-4").end_tokens == set(map(int, listed))


@pytest.mark.parametrize(
    "pattern",
    ["*Llama-3.1*", "*Qwen2.5*", "*Qwen3-0*", "*gemma-2*", "*Phi-3*", "*Nemo-Instruct*", "*SmolLM3*", "*granite-3*"],
)
def test_real_templates_render_a_conversation(pattern):
    tokenizer = gguf_vocabulary(read_gguf(TREE / "models/ggml-vocab-gpt-2.gguf").metadata, "gpt-2").tokenizer
    template = next((TREE / "models/templates").glob(pattern)).read_text(encoding="utf-8")
    chat = ChatFormat(Vocabulary(tokenizer, template, {"bos_token": "<s>", "eos_token": "</s>"}, frozenset(), None))
    turns = [
        Message("system", "Be brief."),
        Message("user", "One?"),
        Message("assistant", "Two."),
        Message("user", "Six?"),
    ]
    text = tokenizer.decode(chat.encode(turns))
    assert all(text.count(turn.content) == 1 for turn in turns)


@pytest.mark.parametrize(
    ("metadata", "pattern"),
    [
        ({"general.architecture": "gemma4", "ollama.renderer": "gemma4-large"}, "google-gemma-4-31B*"),
        ({"general.architecture": "qwen35moe"}, "Qwen3.5-4B*"),
    ],
)
@pytest.mark.parametrize("effort", ["none", "low"])
def test_a_template_that_ollama_leaves_out_writes_the_publishers_prompt(metadata, pattern, effort):
    tokenizer = gguf_vocabulary(read_gguf(TREE / "models/ggml-vocab-gpt-2.gguf").metadata, "gpt-2").tokenizer
    published = next((TREE / "models/templates").glob(pattern)).read_text(encoding="utf-8")
    ours, theirs = (
        ChatFormat(Vocabulary(tokenizer, template, {"bos_token": "<bos>"}, frozenset(), None)).encode(CHAT, effort)
        for template in (as_llama_cpp(metadata)["tokenizer.chat_template"], published)
    )
    assert tokenizer.decode(ours) == tokenizer.decode(theirs)
