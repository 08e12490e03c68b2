"""The oracle is transformers' logits processors, with OpenAI's formula for the two penalties that it lacks."""

from collections import Counter

import pytest
import torch
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor, TopPLogitsWarper

from ragserve.device.cpu import CpuDevice
from ragserve.generation.running.sampling import Sampler
from ragserve.generation.scheduling.sequence import Chunk, Guess, Sequence
from ragserve.placement.layout import Tuning
from ragserve.records import Sampling
from tests import tiny

TOKENS = 24
SETTINGS = [
    {"presence_penalty": 1.5},
    {"frequency_penalty": 0.4},
    {"frequency_penalty": -0.4, "presence_penalty": 0.7},
    {"repetition_penalty": 1.4},
    {"temperature": 0.8},
    {"temperature": 0.8, "top_p": 0.5},
    {"temperature": 0.8, "min_p": 0.3},
    {"temperature": 0.6, "top_p": 0.8, "min_p": 0.1, "repetition_penalty": 1.2, "frequency_penalty": 0.3},
]
PROMPTS = [tiny.prompt(10 + 3 * row) for row in range(len(SETTINGS))]


def uniform(seed, position):
    sequence = Sequence([0], Sampling(seed=seed), None)
    sequence.tokens += [0] * position
    return float(Sampler([Chunk(sequence, 1 + position, [])], 1).arrays["draws"][0, -1])


def plain_answer(model, prompt, sampling):
    answer = []
    for position in range(TOKENS):
        seen = torch.tensor([prompt + answer])
        logits = tiny.reference(model, prompt + answer, 1)[1].double()
        logits = RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)(seen, logits)
        for token, count in Counter(answer).items():
            logits[0, token] -= count * sampling.frequency_penalty + sampling.presence_penalty
        if sampling.temperature:
            logits = TopPLogitsWarper(sampling.top_p)(seen, logits / sampling.temperature)
            chances, tokens = MinPLogitsWarper(sampling.min_p)(seen, logits)[0].softmax(0).sort(descending=True)
            answer.append(int(tokens[chances.cumsum(0) > uniform(sampling.seed, position)][0]))
        else:
            answer.append(int(logits.argmax()))
    return answer


@pytest.fixture(scope="module")
def expected(tiny_llama):
    answers = [plain_answer(tiny_llama[1], p, Sampling(seed=1, **s)) for p, s in zip(PROMPTS, SETTINGS, strict=True)]
    assert all(a != tiny.reference(tiny_llama[1], p, TOKENS)[0] for p, a in zip(PROMPTS, answers, strict=True))
    return answers


@pytest.mark.parametrize("rows", [slice(4), slice(None)], ids=["greedy", "mixed"])
@pytest.mark.parametrize("speculation", [False, True])
def test_each_setting_matches_a_plain_implementation_in_one_batch(tiny_llama, expected, speculation, rows):
    def guessing(sequence, answer):
        """Three right guesses, and then a wrong one."""
        return lambda most: [Guess(token, 4) for token in [*answer[sequence.output_tokens :][:3], 1]][:most]

    tuning = Tuning(speculation=speculation)
    with tiny.rig(tiny_llama[0], CpuDevice(exact=True), "d", tuning=tuning, pass_tokens=64, kv_pages=64) as rig:
        sequences = [rig.submit(p, TOKENS, seed=1, **s) for p, s in zip(PROMPTS[rows], SETTINGS[rows], strict=True)]
        for sequence, answer in zip(sequences, expected, strict=False):
            sequence.copies = guessing(sequence, answer)
        rig.drain()
        assert (rig.engine.counters.accepted_tokens > TOKENS) == speculation
    assert [sequence.output for sequence in sequences] == expected[rows]


def test_draws_invert_the_distribution_that_the_settings_leave():
    logits = torch.tensor([0.1, 0.5, 0.15, 0.25]).log().expand(1000, 4)
    chunks = [Chunk(Sequence([0], Sampling(temperature=1.0), None), 1, [])]

    def counts(temperature, top_p=1.0, min_p=0.0):
        draws = torch.tensor([(temperature, top_p, min_p, (n + 0.5) / 1000) for n in range(1000)])
        return Sampler(chunks, 4).sample(logits, {"draws": draws}).bincount(minlength=4).tolist()

    assert counts(1.0) == [100, 500, 150, 250]
    assert counts(1.0, top_p=0.7) == counts(1.0, min_p=0.4) == [0, 667, 0, 333]
    assert counts(0.5) == [29, 725, 65, 181]
    assert counts(0.0) == counts(1.0, top_p=0.01) == counts(1.0, min_p=1.0) == [0, 1000, 0, 0]
