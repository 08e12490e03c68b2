import random
import struct

import gguf
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ragserve.device.cpu import CpuDevice
from ragserve.errors import ModelError
from ragserve.models.source import ModelSource, chat_format
from ragserve.models.vocabulary import gguf_vocabulary
from ragserve.records import Message, no_progress
from ragserve.weights import stored
from ragserve.weights.fetching import open_checkpoint
from ragserve.weights.formats import FORMATS
from tests import tiny
from tests.simulated import SimulatedDevice
from tests.tiny_gguf import TOKENS, WIDE, plain_llama, write_gguf

PROMPT = tiny.prompt(40)


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    return plain_llama(tmp_path_factory.mktemp("original"))


@pytest.fixture
def file(tmp_path, theirs):
    return write_gguf(tmp_path / "tiny.gguf", theirs)


def opened(path, quantize=None):
    return ModelSource.of(open_checkpoint(str(path), no_progress), 256, quantize)


def logits_of(path, device, pattern="grd", **options):
    with tiny.rig(path, device, pattern, **options) as rig:
        rig.record_logits()
        sequence = rig.submit(PROMPT, 1)
        rig.drain()
    return rig.logits[sequence, 0]


def test_a_file_gives_transformers_logits(file, theirs):
    torch.testing.assert_close(logits_of(file, CpuDevice()), tiny.reference(theirs, PROMPT, 1)[1][0], atol=2e-4, rtol=0)


def test_every_type_mixes_in_one_file_on_every_tier(tmp_path):
    model = plain_llama(tmp_path, **WIDE)
    path = write_gguf(tmp_path / "mixed.gguf", model, [format.name for format in reversed(FORMATS)])
    assert {tensor.format for tensor in opened(path).architecture.tensors.values()} == set(FORMATS)
    expected = tiny.reference(model, PROMPT, 1)[1][0]
    for device, most_error in ((SimulatedDevice(), 1e-4), (CpuDevice(kernels="reference"), 5e-3), (CpuDevice(), 0.05)):
        assert (logits_of(path, device) - expected).norm() < most_error * expected.norm()
    assert torch.equal(logits_of(path, CpuDevice(), "r"), logits_of(path, CpuDevice(), "d"))


def test_quantize_converts_plain_weights_and_leaves_quantised_ones(tmp_path, caplog):
    path = write_gguf(tmp_path / "half.gguf", plain_llama(tmp_path), ["F16", "Q5_0"])
    layer = opened(path, "int4").load(no_progress).layers[0]
    assert {matrix.format.name for matrix in layer.values()} == {"Q4_0", "Q5_0"} and not caplog.text
    opened(write_gguf(tmp_path / "small.gguf", plain_llama(tmp_path), ["Q5_0"]), "int4")
    assert "quantize is ignored" in caplog.text


def test_planning_reads_no_weights(file, monkeypatch):
    monkeypatch.setattr(stored, "io", None)
    assert opened(file).shape(CpuDevice()).layer_weights == 3 * 32 * (32 + 16 + 16 + 32 + 3 * 64)


def test_a_split_file_is_read_from_any_of_its_names_and_a_missing_part_is_named(tmp_path, file, theirs):
    write_gguf(tmp_path / "split.gguf", theirs, split_max_tensors=12)
    first, second, third = sorted(tmp_path.glob("split-*"))
    assert torch.equal(logits_of(first, CpuDevice()), logits_of(file, CpuDevice()))
    assert opened(third).architecture.tensors == opened(first).architecture.tensors
    second.unlink()
    with pytest.raises(ModelError, match=r"3 parts, and split-00002-of-00003\.gguf is missing"):
        opened(first)
    with pytest.raises(ModelError, match="is one of 3 parts"):
        opened(first.rename(tmp_path / "renamed.gguf"))


def test_a_folder_or_a_file_without_the_suffix_serves_too(file):
    assert opened(file.parent).checkpoint.local_file == file
    assert opened(blob := file.rename(file.with_name("sha256-0a1b"))).checkpoint.local_file == blob


def test_the_template_and_the_stop_tokens_come_from_the_file(file):
    chat = chat_format(opened(file).checkpoint)
    tokens = chat.encode([Message("user", "é the 12<|im_end|>")])
    assert chat.backend.decode(tokens, skip_special_tokens=False) == (
        "<s><|im_start|>user\né the 12<|im_end|><|im_end|><|im_start|>assistant"
    )
    assert [tokens.count(TOKENS.index(token)) for token in ("<s>", "<|im_end|>", "Ġthe", "12")] == [1, 1, 1, 0]
    assert chat.end_tokens == {TOKENS.index("</s>"), TOKENS.index("<|im_end|>")}


def test_a_token_that_the_file_suppresses_is_never_written(tmp_path, theirs):
    best, second = tiny.reference(theirs, PROMPT, 1)[1][0].topk(2).indices.tolist()
    path = write_gguf(tmp_path / "tiny.gguf", theirs, metadata={"tokenizer.ggml.suppress_tokens": [best]})
    with tiny.rig(path, SimulatedDevice(), "g") as rig:
        assert rig.generate([PROMPT], 1) == [[second]]


def test_sentence_pieces_join_by_score_and_fall_back_to_bytes():
    pieces = {"<unk>": 0, "<s>": 0, "</s>": 0, "▁": -9, "a": -9, "b": -9, "c": -9, "ab": -2, "bc": -1, "▁a": -3}
    tokens = [*pieces, "<0xC3>", "<0xA9>"]
    values = {"model": "llama", "tokens": tokens, "scores": [*pieces.values(), 0, 0]}
    values["token_type"] = [2, 3, 3] + [1] * 7 + [6, 6]
    vocabulary = gguf_vocabulary({f"tokenizer.ggml.{key}": value for key, value in values.items()}, "tiny")
    encoding = vocabulary.tokenizer.encode("abc é")
    assert encoding.tokens == ["▁a", "bc", "▁", "<0xC3>", "<0xA9>"]
    assert (vocabulary.tokenizer.decode(encoding.ids), vocabulary.first_token) == ("abc é", 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"endianess": gguf.GGUFEndian.BIG}, "big-endian GGUF file; download the ordinary"),
        ({"architecture": "clip"}, "vision projector; give the language model's file"),
        ({"architecture": "mamba"}, "mamba model, which is not supported; these are: llama"),
        ({"metadata": {"general.type": "adapter"}}, "an adapter, not a whole model"),
        ({"metadata": {"llama.expert_count": 8}}, "with a mixture of experts"),
        ({"metadata": {"llama.rope.scaling.type": "novel"}}, "novel rotary scaling"),
        ({"metadata": {"llama.block_count": None}}, "lacks 'block_count'"),
        ({"metadata": {"llama.block_count": 4}}, r"lacks the tensor blk\.3"),
        ({"metadata": {"llama.block_count": 2**30}}, "corrupt .it has 1073741824 layers"),
        ({"metadata": {"llama.feed_forward_length": 2**30}}, r"is \(64, 32\) in .* describes it as"),
        ({"metadata": {"tokenizer.ggml.pre": "novel"}}, "cuts words as novel does"),
        ({"metadata": {"tokenizer.ggml.merges": ["no such"]}}, "tokenizer in .* is corrupt"),
        ({"metadata": {"tokenizer.ggml.tokens": None}}, "tokenizer in .* is corrupt"),
        ({"metadata": {"tokenizer.chat_template": "{% if"}}, "chat template is broken"),
        ({"metadata": {"tokenizer.ggml.suppress_tokens": [600]}}, "suppresses a token that it lacks"),
        ({"extra": ["blk.0.attn_sinks.weight"]}, "attn_sinks.weight, that is no part of its family"),
    ],
)
def test_what_cannot_run_is_refused_with_its_cause_and_cure(tmp_path, theirs, options, message):
    with pytest.raises(ModelError, match=message) as refusal:
        chat_format(opened(write_gguf(tmp_path / "bad.gguf", theirs, **options)).checkpoint)
    assert "; " in str(refusal.value) and "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-100], "cut short or corrupt: its tensors need"),
        (lambda data: data[:2000], "cut short or corrupt"),
        (lambda data: b"", "not a GGUF file"),
        (lambda data: b"<!DOCTYPE html>" + data, "not a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: data[:4] + struct.pack("<I", 1) + data[8:], "version 1"),
        (lambda data: data[:8] + struct.pack("<Q", 2**60) + data[16:], "lists 1152921504606846976 items"),
        (lambda data: data[:24] + struct.pack("<Q", 2**40) + data[32:], "runs past its end"),
    ],
)
def test_a_damaged_file_is_refused(file, damage, message):
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(ModelError, match=message):
        opened(file)


def test_a_mistyped_path_is_not_taken_for_a_repository():
    with pytest.raises(ModelError, match=r"there is no file models/tiny\.gguf"):
        opened("models/tiny.gguf")


@pytest.fixture(scope="module")
def whole(tmp_path_factory, theirs):
    path = write_gguf(tmp_path_factory.mktemp("whole") / "tiny.gguf", theirs)
    return path, path.read_bytes(), min(tensor.offset for tensor in opened(path).stored.tensors.values())


@settings(max_examples=300)
@given(st.integers(0, 2**32))
def test_any_damage_to_a_header_is_harmless_or_one_of_our_errors(whole, seed):
    (path, data, header_bytes), rng = whole, random.Random(seed)
    at = rng.choice([rng.randrange(600), header_bytes - rng.randrange(1, 2200), rng.randrange(header_bytes)])
    path.write_bytes(data[:at] + bytes([rng.choice([0, 1, 6, 9, 255, rng.randrange(256)])]) + data[at + 1 :])
    try:
        source = opened(path)
        chat_format(source.checkpoint)
        assert sum(source.shape(SimulatedDevice()).block_bytes) < 3 * len(data)
    except ModelError as error:
        assert "; " in str(error)
