"""Translates a chat template from Go's language, in which Ollama keeps it, to the Jinja that other models bring."""

import json
import re
from collections.abc import Iterator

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


def to_jinja(template: str) -> str:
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
