"""Replies as each kind of thinking model writes them, and a way to put one through a chat format."""

import re

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from ragserve.generation.text import TokenReply
from ragserve.models.chat import ChatFormat
from ragserve.models.vocabulary import Vocabulary

THOUGHT, ANSWER = "Perhaps 4 < 5.\nNo: é.", "It is 5."
TAGGED = f"<think>\n{THOUGHT}\n</think>\n\n{ANSWER}"
OPENED = f"{THOUGHT}\n</think>\n\n{ANSWER}"
GEMMA = f"<|channel>thought\n{THOUGHT}\n<channel|>{ANSWER}"
FINAL = f"<|channel|>final<|message|>{ANSWER}"
CHANNELS = f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant{FINAL}"
_MARKER = re.compile(r"</?think>|<\|\w+\|?>|<\w+\|>|\[/?THINK\]")


def chat_for(template, markers="special"):
    """A format over single bytes, in which the markers are `special` tokens, plain `added` ones, or `spelt` out."""
    tokenizer = Tokenizer(models.BPE({c: n for n, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    found = sorted({*_MARKER.findall(template + TAGGED + GEMMA + CHANNELS)}) if markers != "spelt" else []
    tokenizer.add_tokens([AddedToken(marker, special=markers == "special") for marker in found])
    return ChatFormat(Vocabulary(tokenizer, template, {"bos_token": "", "eos_token": ""}, frozenset(), None))


def parsed(chat, prompt, written, stop=()):
    """The reasoning and the answer, when the model writes this after the prompt."""
    texts, thoughts = [], []
    reply = TokenReply(chat, chat.opening(prompt), stop, texts.append, thoughts.append)
    any(reply.push(token) for token in chat.backend.encode(written, add_special_tokens=False).ids)
    reply.flush()
    assert ("".join(thoughts), "".join(texts)) == (reply.reasoning, reply.text)
    return reply.reasoning, reply.text
