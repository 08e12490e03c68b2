"""A model's tokenizer, chat template and special tokens, and how a folder in transformers' layout gives them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from ragserve.errors import reading_model

_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")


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
        return _read(folder)


def _read(folder: Path) -> Vocabulary:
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
    defaults: dict[str, Any] = {}
    if (folder / "tokenizer.json").exists() and "LlamaTokenizer" not in kind:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    else:
        from transformers import AutoTokenizer

        theirs = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        tokenizer, defaults = theirs.backend_tokenizer, theirs.special_tokens_map
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer, defaults
