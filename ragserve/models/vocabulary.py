"""A model's tokenizer, chat template and special tokens, from a folder in transformers' layout or a GGUF header."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from ragserve.errors import ModelError, reading_model
from ragserve.models.encoder_tokens import plain

log = logging.getLogger(__name__)

_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_MARKER_KINDS = (_UNKNOWN, _CONTROL, _USER_DEFINED)
_SPACE = "▁"

# GGUF names how text is cut into words, and does not store it. These are the patterns of the publishers' tokenizers.
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _words(number: str, letters: str = r"\p{L}") -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_BLANKS}"


def _cased_words(number: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


_LLAMA3_NAMES = ("llama3", "llama-v3", "llama-bpe", "falcon3", "lfm2")
_WORD_PATTERNS: dict[tuple[str, ...], tuple[str, ...]] = {
    ("default",): (r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"),
    ("gpt-2", "phi-2", "mpt", "olmo", "granite-docling"): (_GPT2,),
    ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"): (r"\p{N}", _GPT2),
    (*_LLAMA3_NAMES, "dbrx", "smaug-bpe"): (_words(r"\p{N}{1,3}"),),
    ("qwen2", "deepseek-r1-qwen", "stablelm2", "megrez"): (_words(r"\p{N}"),),
    ("qwen35",): (_words(r"\p{N}", r"\p{L}\p{M}"),),
    ("tekken", "pixtral"): (_cased_words(r"\p{N}"),),
    ("gpt-4o", "llama4"): (_cased_words(r"\p{N}{1,3}", f"{_CONTRACTION}?"),),
    ("deepseek-coder",): (
        r"[\r\n]",
        r"\s?\p{L}+",
        r"\s?\p{P}+",
        "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
        r"\p{N}",
    ),
}
_WHOLE_WORDS_FIRST = (*_LLAMA3_NAMES, "tekken", "pixtral")  # These also begin every prompt with a token.
# Files list one stop token, where chat models often have several.
_ENDS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<end_of_turn>"}
_ENDS |= {"<eos>", "</s>", "<turn|>", "<|EOT|>", "<｜end▁of▁sentence｜>", "<|return|>", "<|call|>"}
_ENDS |= {"<|tool_response>"}
_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


@dataclass(frozen=True)
class Vocabulary:
    """`named_tokens`, such as `bos_token`, are for the template. Every prompt begins with `first_token`, if any."""

    tokenizer: Tokenizer
    template: str | None
    named_tokens: Mapping[str, str]
    end_tokens: frozenset[int]
    first_token: int | None
    stop: tuple[str, ...] = ()


def read_vocabulary(folder: Path, name: str) -> Vocabulary:
    with reading_model(f"cannot load the tokenizer of {name}", "it needs a tokenizer.json"):
        return _in_folder(folder)


def _in_folder(folder: Path) -> Vocabulary:
    def settings(file: str) -> dict[str, Any]:
        return dict(json.loads((folder / file).read_bytes())) if (folder / file).exists() else {}

    options = settings("special_tokens_map.json") | settings("chat_template.json") | settings("tokenizer_config.json")
    tokenizer, defaults = _tokenizer(folder, str(options.get("tokenizer_class")))
    options = defaults | options
    if not tokenizer.encode("a", add_special_tokens=False).ids:
        raise ValueError("it has no vocabulary")
    for _, token in sorted(options.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0])):
        if tokenizer.token_to_id(token["content"]) is None:
            tokenizer.add_tokens([AddedToken(token["content"], **{k: token[k] for k in _TOKEN_OPTIONS if k in token})])
    texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in options.items()}
    named = {key: text for key, text in texts.items() if key.endswith("_token") and isinstance(text, str)}

    template_file = folder / "chat_template.jinja"
    template = template_file.read_text(encoding="utf-8") if template_file.exists() else options.get("chat_template")
    if isinstance(template, list):
        template = next((entry["template"] for entry in template if entry["name"] == "default"), None)

    listed = [settings(file).get("eos_token_id") for file in ("config.json", "generation_config.json")]
    listed.append(tokenizer.token_to_id(named.get("eos_token", "")))
    end_tokens = {token for ids in listed for token in (ids if isinstance(ids, list) else [ids]) if token is not None}
    beginning = tokenizer.token_to_id(named.get("bos_token", ""))
    begins = options.get("add_bos_token") or tokenizer.encode("a").ids[0] == beginning
    # A template writes the beginning itself if the model wants one.
    return Vocabulary(tokenizer, template, named, frozenset(end_tokens), beginning if begins and not template else None)


def _tokenizer(folder: Path, kind: str) -> tuple[Tokenizer, dict[str, Any]]:
    """The tokenizer, and the special tokens that its class assumes. transformers builds Llama 2's anew."""
    if (folder / "tokenizer.json").exists() and "LlamaTokenizer" not in kind:
        return plain(Tokenizer.from_file(str(folder / "tokenizer.json"))), {}
    from transformers import AutoTokenizer

    theirs = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    return plain(theirs.backend_tokenizer), theirs.special_tokens_map


def gguf_vocabulary(metadata: Mapping[str, Any], name: str) -> Vocabulary:
    with reading_model(f"the tokenizer in {name} is corrupt", "download the file again"):
        return _in_gguf(metadata, name)


def _in_gguf(metadata: Mapping[str, Any], name: str) -> Vocabulary:
    values = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    tokens, method, cutting = values["tokens"], values["model"], values.get("pre", "default")
    kinds = values.get("token_type") or [_NORMAL] * len(tokens)
    ids = {token: number for number, token in enumerate(tokens)}
    if method != "llama" and values.get("metaspace.prepend_scheme", "never") != "never":
        raise ModelError(f"{name} puts a space before its text, which is not supported; give the original model")
    if method == "gpt2":
        tokenizer = _byte_level(ids, values["merges"], cutting, name)
    elif method == "llama":
        merges = _merges_by_score(ids, values["scores"], kinds)
        tokenizer = _sentence_pieces(ids, merges, values.get("add_space_prefix", True))
    elif method == "gemma4":
        tokenizer = _sentence_pieces(ids, _pairs(values["merges"]), space_first=False)
    else:
        raise ModelError(f"{name} has a {method} tokenizer, which is not supported; give the original model")
    if values.get("normalizer.nfc"):
        tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), *filter(None, [tokenizer.normalizer])])
    if method == "gpt2" and "pre" not in values:
        log.warning("%s does not say how to cut text into words, so answers may be worse; use a newer file", name)
    if "tokenizer.chat_template" not in metadata:
        log.warning("%s has no chat template, so it may not follow instructions; use an instruction-tuned model", name)

    # Phi-3's markers swallow the white space after them, which its file does not record.
    strips = metadata.get("general.architecture") == "phi3" and method == "llama"
    markers = {token: kind for token, kind in zip(tokens, kinds, strict=True) if kind in _MARKER_KINDS}
    stripping = markers.keys() - {"<unk>", "<s>", "<|endoftext|>"} if strips else ()
    added = [
        AddedToken(token, special=kind != _USER_DEFINED, normalized=False, rstrip=token in stripping)
        for token, kind in markers.items()
    ]
    tokenizer.add_tokens(added)

    defaults = {"unknown": 0, "bos": 1, "eos": 2} if method == "llama" else {}
    listed = {role: values.get(f"{role}_token_id", defaults.get(role)) for role in (*_NAMED.values(), "eot", "eom")}
    special = {role: token for role, token in listed.items() if token is not None and 0 <= token < len(tokens)}
    end_tokens = {token for role, token in special.items() if role in ("eos", "eot", "eom")}
    end_tokens |= {ids[token] for token in markers.keys() & _ENDS if markers[token] == _CONTROL or token != "</s>"}
    stop = metadata.get("ollama.stop", ())
    end_tokens |= {*values.get("eos_token_ids", ()), *(ids[token] for token in stop if token in markers)}
    if "<|return|>" in ids:  # Then <|end|> closes only the reasoning.
        end_tokens -= {ids.get("<|end|>")}
    begins = values.get("add_bos_token", method != "gpt2" or cutting in _WHOLE_WORDS_FIRST)
    return Vocabulary(
        plain(tokenizer),
        metadata.get("tokenizer.chat_template"),
        {key: tokens[special[role]] for key, role in _NAMED.items() if role in special},
        frozenset(end_tokens),
        special.get("bos") if begins else None,
        tuple(text for text in stop if text and ids.get(text) not in end_tokens),
    )


def _byte_level(ids: dict[str, int], merges: Sequence[str], cutting: str, name: str) -> Tokenizer:
    patterns = next((patterns for names, patterns in _WORD_PATTERNS.items() if cutting in names), None)
    if patterns is None:
        raise ModelError(f"{name} cuts words as {cutting} does, which is not supported; give the original model")
    tokenizer = Tokenizer(models.BPE(ids, _pairs(merges), ignore_merges=cutting in _WHOLE_WORDS_FIRST))
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentence_pieces(ids: dict[str, int], merges: list[tuple[str, str]], space_first: bool) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    prefix = [normalizers.Prepend(_SPACE)] if space_first else []
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
    unprefix = [decoders.Strip(" ", left=1)] if space_first else []
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *unprefix]
    )
    return tokenizer


def _pairs(merges: Sequence[str]) -> list[tuple[str, str]]:
    return [(merge[:at], merge[at + 1 :]) for merge in merges for at in [merge.index(" ", 1)]]


def _merges_by_score(ids: dict[str, int], scores: Sequence[float], kinds: Sequence[int]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the best-scored piece, so each way to cut a piece is a merge."""
    pieces = sorted(
        (piece for piece, number in ids.items() if kinds[number] == _NORMAL), key=lambda piece: -scores[ids[piece]]
    )
    return [
        (piece[:at], piece[at:])
        for piece in pieces
        for at in range(len(piece) - 1, 0, -1)
        if piece[:at] in ids and piece[at:] in ids
    ]
