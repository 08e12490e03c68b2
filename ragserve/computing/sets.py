"""Questions about a set of documents: whether this is one, which documents it concerns, and what to read of each."""

import glob
import re
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ragserve.computing.fields import Field
from ragserve.computing.forms import Form, Json, by_example, one_of, record
from ragserve.index.words import content_stems, stems
from ragserve.records import Query, Where
from ragserve.retrieval import Entry, IndexView

MOST_READ = 24
"""Documents that are read for one question. Those whose value is kept from before do not count."""

_MOST_MEMBERS, _MOST_WORDS, _RANKED_PASSAGES = 2000, 24, 100
_ANY_KIND = stems("documents docs files")
_INSTRUCTIONS = (
    "A firm has many documents. Say in JSON whether one passage can answer the question, or whether every document of "
    "one kind must be read. In that case, give the question to put to each of them."
)
_ONE: Json = {"read": "one passage"}


def _every(kind: str, column: str | None = None, ask: str = "", type: str = "") -> Json:
    return {"read": "every document", "kind": kind, "column": column} | ({"ask": ask, "type": type} if column else {})


_EXAMPLES: Sequence[tuple[str, Json]] = [
    ("What is the notice period in the Harlow lease?", _ONE),
    ("Which leases run over six months?", _every("leases", "months", "How many months does it run?", "number")),
    ("Which forms do I need to claim travel costs?", _ONE),
    ("How many days of holiday do employees get?", _ONE),
    ("How many invoices do we have?", _every("invoices")),
    ("What are the steps to reset the printer?", _ONE),
    ("How many CVs mention Python?", _every("CVs", "Python", "Does it mention Python?", "yes/no")),
    ("What types of loans are available to students?", _ONE),
    ("What is the total of all receipts?", _every("receipts", "total", "What is the total amount?", "number")),
    ("Does the policy allow working from home?", _ONE),
    ("Which of our contracts are with Hexa?", _every("contracts", "party", "Who is it with?", "text")),
    ("Which policies are underwritten by Aviva?", _every("policies", "insurer", "Who underwrites it?", "text")),
    ("Which countries signed the treaty?", _ONE),
    ("Which permit expires first?", _every("permit", "expiry", "When does it expire?", "date")),
    ("average salary in the offers", _every("offers", "salary", "What is the salary?", "number")),
    ("Setting up shared mailboxes", _ONE),
    ("Is Nokia's margin improving? If not, explain why.", _ONE),
    ("I want to change my plan and see my charges", _ONE),
    ("Tell me more about the safety rules.", _ONE),
]


@dataclass(frozen=True)
class SetQuestion:
    """`kind` is the question's word for the documents. Without a `field`, it asks only which there are."""

    kind: str
    field: Field | None


@dataclass(frozen=True)
class Members:
    """The documents that are `named` as of the kind, and the `others` in folders where many are. `where` has both."""

    named: Sequence[Entry]
    others: Sequence[Entry]
    where: Where


def set_form(question: str) -> Form[SetQuestion | None]:
    kinds = [word for word in re.findall(r"\w+", question) if content_stems(word)][:_MOST_WORDS] or ["documents"]
    every = {"read": {"const": "every document"}, "kind": one_of(*kinds)}
    field = {
        "column": {"type": "string", "pattern": r"^\w[\w ]{0,23}$"},
        "ask": {"type": "string", "pattern": r"^\w[^?\n]{4,100}\?$"},
        "type": one_of("text", "number", "date", "yes/no"),
    }
    shapes: list[Json] = [{"read": {"const": _ONE["read"]}}, every | {"column": {"type": "null"}}, every | field]

    def read(reply: Json | None) -> SetQuestion | None:
        if reply is None or reply == _ONE:
            return None
        asked = reply["column"] and Field(name=reply["column"], question=reply["ask"], type=reply["type"])
        return SetQuestion(reply["kind"], asked)

    return Form(by_example(_INSTRUCTIONS, _EXAMPLES, question), {"anyOf": [*map(record, shapes)]}, read)


def members(view: IndexView, about: SetQuestion, where: Where) -> Members | None:
    """The likeliest to have the field come first. None if nothing says which documents are meant, or they are many.

    A word in openings may be only a topic, and a capital one in names a firm. It is a kind where it fills a folder.
    """
    everything, are_all_listed = view.entries(where, _MOST_MEMBERS), view.count(where) <= _MOST_MEMBERS
    by_name = view.about(about.kind, where, openings=False)
    holders = {*by_name, *view.about(about.kind, where, openings=True)}
    sizes, shares = Counter(map(_folder, everything)), Counter(map(_folder, holders))
    filled = {folder for folder, count in shares.items() if are_all_listed and 1 < count >= sizes[folder] / 2}
    named = {entry for entry in holders if _folder(entry) in filled}.union(() if about.kind.istitle() else by_name)
    if are_all_listed and (stems(about.kind) <= _ANY_KIND or (where and len(named) < 2)):
        named = set(everything)
    if len(named) < 2:
        return None
    others = [entry for entry in everything if entry not in named and _folder(entry) in filled]
    chosen = tuple(entry.document for entry in (*named, *others))
    [found] = view.find(
        [Query(about.field.question if about.field else about.kind, _RANKED_PASSAGES, documents=chosen)]
    )
    ranks = {source.document: rank for rank, source in reversed(list(enumerate(found.sources)))}

    def likeliest(entries: Sequence[Entry]) -> list[Entry]:
        return sorted(entries, key=lambda entry: (ranks.get(entry.document, len(found.sources)), entry.name))

    folders = sorted(set(map(_folder, named)))
    globs = tuple(f"{glob.escape(folder)}/*" for folder in folders if "" not in folders)
    return Members(likeliest(list(named)), likeliest(others), where or globs or None)


def command_for(field: Field, where: Where) -> str:
    """What reads them all."""
    globs = [where] if isinstance(where, str) else where or ()
    return shlex.join(
        ["ragserve", "extract", *(part for each in globs for part in ("--where", each)), "--field", str(field)]
    )


def _folder(entry: Entry) -> str:
    return entry.name.rpartition("/")[0]
