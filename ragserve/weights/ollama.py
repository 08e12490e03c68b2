"""Ollama's models: where its store keeps them, and how the headers that it writes differ from llama.cpp's.

It keeps chat templates in Go's language, which is translated to the Jinja that other models bring.
"""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ragserve.errors import ModelError, reading_model
from ragserve.paths import at_home

PREFIX = "ollama:"
_STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")  # A user's, and the Linux service's.
_KEYS = {"rope.global.freq_base": "rope.freq_base", "rope.local.freq_base": "rope.freq_base_swa"}
_KEYS |= {f"rope.scaling.beta_{pace}": f"rope.scaling.yarn_beta_{pace}" for pace in ("fast", "slow")}
_KEYS |= dict.fromkeys(("rope.scaling_beta", "rope.scaling.llama_4_scaling_beta"), "attention.temperature_scale")
_KEYS |= {"rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier", "norm_top_k_prob": "expert_weights_norm"}
_WORD_RULES = {"gpt-oss": "gpt-4o", "lfm2": "lfm2", "mistral3": "tekken", "qwen3": "qwen2", "qwen3vl": "qwen2"}
_GEMMA3 = {"attention.layer_norm_rms_epsilon": 1e-6, "attention.key_length": 256, "rope.freq_base": 1e6}
_STRETCHED_GEMMA3_LAYERS = (34, 48, 62)

_TURNS = "{{ range .Messages }}%s{{ if eq .Role `assistant` }}%s{{ else }}{{ .Role }}{{ end }}\n"
_CHATML = _TURNS % ("<|im_start|>", "assistant") + "{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"
_GEMMA4 = "<bos>" + _TURNS % ("<|turn>", "model") + "{{ if and $.Think (eq .Role `system`) }}<|think|>\n{{ end }}"
_GEMMA4 += "{{ .Content }}<turn|>\n{{ end }}<|turn>model\n"
_TEMPLATES = {
    "gemma3": "<bos>{{ range .Messages }}{{ if ne .Role `system` }}<start_of_turn>{{ if eq .Role `user` }}user"
    "{{ else }}model{{ end }}\n{{ .Content }}<end_of_turn>\n{{ end }}{{ end }}<start_of_turn>model\n",
    "gemma4": _GEMMA4,
    "gemma4-large": _GEMMA4 + "{{ if not .Think }}<|channel>thought\n<channel|>{{ end }}",
    "qwen35": _CHATML + "<think>\n{{ if not .Think }}\n</think>\n\n{{ end }}",
    "qwen3vl": _CHATML,
    "qwen3-vl-thinking": _CHATML + "<think>\n",
}
"""For files without a template, since Ollama writes these prompts in its code: by that code's name, or by family."""

_STRING = r'"(?:\\.|[^"\\])*"|`[^`]*`'
_ACTION = re.compile(rf"(?:\s*{{{{-\s|{{{{)\s*(/\*.*?\*/|(?:{_STRING}|.)*?)(?:\s-}}}}\s*|\s*}}}})", re.DOTALL)
_STATEMENT = re.compile(r"((?:else if|if|else|range|with|end|break|continue)\b)?\s*(?:(\$[\w$, ]+?)\s*:?=)?(.*)", re.S)
_WORD = re.compile(rf"{_STRING}|[(|]|\)[.\w]*|[^\s()|]+")
_OPERATORS = {"and": " and ", "or": " or ", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "print": "~"}
_CALLS = {"not": "not {0}", "len": "{0}|length", "eq": "{0} in [{1}]", "index": "{0}[{1}]", "json": "{0}|tojson"}
_CALLS |= {"slice": "{0}[{2}:{3}]", "printf": "{0}|format({1})", "currentDate": "strftime_now('%Y-%m-%d')"}
# A template that knows `.Messages` is run once. An older one is run for each question, up to the last answer.
_FRAME = """{% set go = namespace(messages=[]) %}
{% for m in messages %}{% set go.messages = go.messages + [dict(Role=m.role, Content=m.content)] %}{% endfor %}
{% set system = messages|selectattr("role", "eq", "system")|join("\\n\\n", "content") %}
{% for turn in (messages|rejectattr("role", "eq", "system")|list)[FIRST:] %}{% if FIRST or turn.role == "user" %}
{% set root = dict(Messages=go.messages, System=system if loop.first else "", Prompt=turn.content, IsThinkSet=true,
Response="" if loop.last or loop.nextitem.role == "user" else loop.nextitem.content, is_cut=loop.last and not FIRST,
Think=reasoning_effort is defined, ThinkLevel=reasoning_effort or "") %}{% set dot = root %}"""


def find(name: str) -> tuple[Path, dict[str, Any]]:
    """The model's file, and the metadata that its manifest adds."""
    stores = [Path(os.environ["OLLAMA_MODELS"])] if os.environ.get("OLLAMA_MODELS") else list(map(Path, _STORES))
    wanted = name.removeprefix(PREFIX)
    with reading_model(f"cannot read {name}", "check its permissions, or pull it again"):
        paths = (path for store in stores[::-1] for path in at_home(store).glob("manifests/*/*/*/[!.]*"))
        held = {_short("/".join(path.parts[-4:-1]) + f":{path.name}"): path for path in paths}
        if _short(wanted) not in held:
            raise ModelError(
                f"Ollama has no {wanted} in {' or '.join(map(str, stores))}, but {', '.join(sorted(held)) or 'nothing'}"
                f"; run `ollama pull {wanted}`, or set OLLAMA_MODELS to its folder of models"
            )
        return _read_manifest(held[_short(wanted)], name)


def _short(name: str) -> str:
    return name.lower().removeprefix("registry.ollama.ai/").removeprefix("library/").removesuffix(":latest")


def _read_manifest(path: Path, name: str) -> tuple[Path, dict[str, Any]]:
    manifest = json.loads(path.read_bytes())
    layers = {own["mediaType"].rpartition(".")[2]: own for own in manifest["layers"] or ()}
    layers["config"] = manifest["config"]
    blobs = {kind: path.parents[4] / "blobs" / own["digest"].replace(":", "-") for kind, own in layers.items()}
    if "adapter" in blobs or "model" not in blobs:
        cause = "has an adapter" if "adapter" in blobs else "is a cloud or MLX model, with no GGUF file"
        raise ModelError(f"{name} {cause}; give Ollama's address as generator_url, or choose another model")
    texts = {kind: blobs[kind].read_text(encoding="utf-8") for kind in blobs.keys() & {"config", "params", "template"}}
    renderer = json.loads(texts["config"]).get("renderer")
    metadata = {"ollama.renderer": renderer, "ollama.stop": json.loads(texts.get("params", "{}")).get("stop") or []}
    if not renderer and texts.get("template", "").strip() not in ("", "{{ .Prompt }}"):
        metadata["tokenizer.chat_template"] = _to_jinja(texts["template"])
    return blobs["model"], metadata


def as_llama_cpp(stored: dict[str, Any]) -> dict[str, Any]:
    """The metadata as llama.cpp would have written it, with what Ollama knows only in its code."""
    theirs = str(stored.get("general.architecture"))
    kind = "gpt-oss" if theirs == "gptoss" else theirs
    own = {key.removeprefix(f"{theirs}."): value for key, value in stored.items() if key.startswith(f"{theirs}.")}
    metadata = stored | {"general.architecture": kind}
    if kind == "gemma3" and own.keys() & {"mm.tokens_per_image", "rope.local.freq_base", "vision.block_count"}:
        own = _GEMMA3 | own | {"final_logit_softcapping": 0}
        own |= {"rope.scaling.factor": 8.0} if own.get("block_count") in _STRETCHED_GEMMA3_LAYERS else {}
        metadata["tokenizer.ggml.add_space_prefix"] = False
    elif kind.startswith("qwen35") and isinstance(heads := own.get("attention.head_count_kv"), list) and 0 in heads:
        own["attention.recurrent_layers"] = [not count for count in heads]
    elif theirs == "gptoss":
        own.setdefault("rope.scaling.type", "yarn")
    metadata |= {f"{kind}.{_KEYS.get(key, key)}": value for key, value in own.items()}
    tokens, rules = stored.get("tokenizer.ggml.tokens"), stored.get("tokenizer.ggml.pre") or "default"
    is_llama3 = isinstance(tokens, list) and tokens[128_009:128_010] == ["<|eot_id|>"]
    if rules == "default" and (known := "llama-bpe" if is_llama3 else _WORD_RULES.get(kind.removesuffix("moe"))):
        metadata["tokenizer.ggml.pre"] = known
    elif rules == "gemma4":
        metadata["tokenizer.ggml.model"] = "gemma4"
    renderer = stored.get("ollama.renderer")
    if template := _TEMPLATES.get(str(renderer)) or _TEMPLATES.get(kind.removesuffix("moe")):
        metadata.setdefault("tokenizer.chat_template", _to_jinja(template))
    if renderer and "tokenizer.chat_template" not in metadata:
        raise ModelError(f"only Ollama can write {renderer}'s prompts; give Ollama's address as generator_url")
    return metadata


def _to_jinja(template: str) -> str:
    """What it cannot translate fails when the result is compiled or run."""
    parts, ends = [_FRAME.replace("FIRST", "-1" if ".Messages" in template else "0")], list[str]()
    if ".Messages" not in template and ".Response" not in template:
        template += "{{ .Response }}"
    for number, text in enumerate(_ACTION.split(template)):
        if number % 2 == 0:
            parts.append(f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}")
        elif not text.startswith("/*"):
            parts += [f"{{% {statement} %}}" for statement in _statements(text, ends)]
    return "".join(parts) + "{% endif %}{% endfor %}"


def _statements(action: str, ends: list[str]) -> Iterator[str]:
    """`ends` has what will close each open block."""
    keyword, declared, pipeline = _STATEMENT.findall(action)[0]
    value, names = _pipeline(iter(_WORD.findall(pipeline))), re.findall(r"\w+", declared)
    if ".Response" in action and keyword != "else if":
        yield from ("if root.is_cut", "break", "endif")
    if keyword in ("range", "with"):
        ends.append("endfor")
        yield f"for dot in {value}" if keyword == "range" else f"for dot in [{value}] if dot"
        yield from (
            f"set go.var_{name} = {own}" for name, own in zip(names[::-1], ("dot", "loop.index0"), strict=False)
        )
        return
    if names:
        yield f"set go.var_{names[0]} = {value}"
    if keyword in ("if", "else if"):
        ends += ["endif"] * (keyword == "if")
        yield f"{keyword.replace('else ', 'el')} {value}"
    elif keyword:
        yield ends.pop() if keyword == "end" and ends else f"{keyword} {value}"
    elif not names:
        yield f"print {value}"


def _pipeline(words: Iterator[str], piped: tuple[str, ...] = ()) -> str:
    """Reads up to a closing bracket. A function precedes its arguments, and what is `piped` in is the last of them."""
    terms = []
    while (word := next(words, ")"))[0] not in ")|":
        terms.append(_pipeline(words) if word == "(" else _term(word))
    head, *arguments = *(terms or [""]), *piped
    if head in _OPERATORS:
        head = f"({_OPERATORS[head].join(arguments)})"
    elif head in _CALLS:
        first, *others = arguments or [""]
        head = f"({_CALLS[head].format(first, ', '.join(others), *others, '', '')})"
    elif arguments:
        head = f"{head}({', '.join(arguments)})"
    return _pipeline(words, (head,)) if word == "|" else head + word[1:]


def _term(word: str) -> str:
    if word[0] == "`":
        return json.dumps(word[1:-1], ensure_ascii=False)
    if word[0] == "$":
        return re.sub(r"^\$(\w*)", lambda name: f"go.var_{name[1]}" if name[1] else "root", word)
    return f"dot{word.rstrip('.')}" if word[0] == "." else word
