"""Tiny random encoders of each family, held to transformers."""

from dataclasses import replace

import pytest
import torch
import transformers

from ragserve.device import open_device
from ragserve.device.cpu import CpuDevice
from ragserve.kernels.cpu import cpu_kernels
from ragserve.kernels.cpu.instructions import supported
from ragserve.kernels.cuda.check import agrees
from ragserve.kernels.table import REFERENCE
from ragserve.models.encoder import Encoder
from ragserve.models.encoder_tokens import Tokens
from ragserve.units import MIB
from tests.kernels.tables import make_table
from tests.simulated import SimulatedDevice

SIZES = {"vocab_size": 99, "hidden_size": 128, "num_attention_heads": 4, "intermediate_size": 256, "num_labels": 1}
MODERN = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")} | {"local_attention": 16}
MODELS = {
    "bert": ("bert", {}),
    "bert of an odd width": ("bert", {"hidden_size": 40, "intermediate_size": 72}),
    "xlm-r": ("xlm-roberta", {"type_vocab_size": 1}),
    "modernbert": ("modernbert", MODERN | {"hidden_activation": "silu", "classifier_activation": "silu"}),
    "modernbert with biases": (
        "modernbert",
        MODERN | {"attention_bias": True, "mlp_bias": True, "norm_bias": True, "classifier_pooling": "mean"},
    ),
}
LENGTHS = [70, 1, 16, 300, 33, 2]


@pytest.fixture(scope="module", params=MODELS)
def case(request, tmp_path_factory):
    kind, options = MODELS[request.param]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | options, num_hidden_layers=3)
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.08 * torch.randn_like(parameter)
    model.save_pretrained(folder := tmp_path_factory.mktemp("encoder"))
    texts = [Tokens(torch.randint(3, 99, (n,)).tolist(), n // 3 + 1 if kind == "bert" else n) for n in LENGTHS]
    outputs = []
    for text in texts:
        segments = {"token_type_ids": (torch.arange(len(text.ids)) >= text.second_at).long()[None]}
        inputs = {"input_ids": torch.tensor([text.ids])} | (segments if kind == "bert" else {})
        hidden = model.base_model(**inputs).last_hidden_state[0]
        outputs.append((hidden[0], hidden.mean(0), model(**inputs).logits[0]))
    return Encoder.load(folder), texts, [torch.stack(own) for own in zip(*outputs, strict=True)]


@pytest.mark.parametrize("table", ["reference", *(option.name for option in supported()[:2])])
def test_states_and_logits_are_those_of_transformers(case, table):
    encoder, texts, (firsts, means, logits) = case
    encoder = replace(encoder, kernels=REFERENCE if table == "reference" else cpu_kernels(table))
    assert torch.cosine_similarity(encoder.pooled(texts, mean=False), firsts).min() > 0.999
    assert torch.cosine_similarity(encoder.pooled(texts, mean=True), means).min() > 0.999
    assert torch.allclose(encoder.logits(texts), logits, atol=0.08)


@pytest.mark.parametrize("mean", [False, True])
def test_a_result_does_not_depend_on_its_batch(case, mean):
    encoder, texts, _ = case
    alone = torch.cat([encoder.pooled([text], mean) for text in texts])
    assert torch.allclose(encoder.pooled(texts, mean), alone, atol=1e-5)


def test_a_copy_on_a_card_agrees_and_keeps_to_the_bytes_that_it_states(case):
    encoder, texts, (_, means, _) = case
    device = SimulatedDevice()
    device.limit(encoder.bytes_on(device) - 64 * MIB)  # It has no cuBLAS, and rounds nothing up.
    copy = encoder.on(device)
    assert device.used_bytes > 0
    assert torch.cosine_similarity(copy.pooled(texts, mean=True), means).min() > 0.999
    copy.pooled([Tokens([5] * 496)] * (copy.batch_tokens // 496), mean=False)
    del copy
    assert device.used_bytes == 0


@pytest.fixture(scope="module")
def tried():
    """The trials that have passed, since families share some."""
    return set()


@pytest.mark.parametrize("case", ["bert", "modernbert"], indirect=True)
def test_tritons_kernels_run_an_encoder_and_pass_its_trials(case, tried):
    encoder, texts, (firsts, _, _) = case
    device = open_device("auto")
    device.kernels = make_table("triton")[0]
    assert torch.cosine_similarity(encoder.on(device).pooled(texts[4:], mean=False), firsts[4:]).min() > 0.995
    trials, dtype = encoder.trials(device)
    assert all(agrees(device.kernels, trial, device.torch_device, dtype) for trial in set(trials) - tried)
    tried.update(trials)


def test_a_copy_on_a_card_leaves_no_tensor_on_the_host(case):
    encoder, texts, _ = case
    device = CpuDevice(kernels="reference")
    device.torch_device = torch.device("meta")  # torch refuses to mix it with the CPU, as it does a GPU.
    assert encoder.on(device)._hidden_states(texts, only_first=True).is_meta
