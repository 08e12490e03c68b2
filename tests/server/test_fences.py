"""A key cannot tell the index from one that holds nothing outside its folders, whatever it asks of whichever route.

The drive, the keys and the requests are random. Routes come from the router and bodies from the server's own schemas,
so a new route or tool is tried as soon as it is added. `tests/server/fence_mutants.py` shows that each read is covered.
"""

import inspect
import random
import re
import shutil
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch
from urllib.parse import quote

import pytest

from ragserve.records import Query, Scope
from ragserve.retrieval import IndexView, keywords
from tests.server.modelless import modelless, write_files

SEEDS, ROUNDS = (1,), 8
FOLDERS = ["hr", "hr/pay", "hr2", "hr-old", "legal/hr", "legal", "sales", "sales [2024]"]
SHARED = ["leave", "salary", "contract", "invoice", "travel", "printer", "parking", "holiday"]
QUESTIONS = [
    "{word} {shared}",
    "What is the {shared} for {Word}?",
    "{shared} {slip}",
    "{shared} {title_slip}",
    "{shared} policy",
    "Summarise {title}.md",
    "What does the {title} file say about {shared}?",
    "Which documents are there?",
    "Summarise the document",
    "How many {shared} rows are there?",
    "Which is the current {shared} policy?",
]
CHANGING = re.compile(
    r'"(\w+_s|created|created_at|rss_bytes|in_flight)\\?": [-\d.e]+|'
    r'(chatcmpl-|resp_|message_)\w+|"(backlog|memory)": \{.*?\}+(?=, ")'
)


@dataclass
class Drive:
    """Each file has words of its own: a `title`, a `word` that questions use, and a `secret` that none does."""

    root: Path
    files: dict[str, dict[str, str]]
    keys: list[dict]

    def opens(self, key, name):
        """The oracle: plain paths, with no help from the product."""
        folders = [self.root / folder.removeprefix("drive/") for folder in key["folders"]]
        ends = (self.root / name, (self.root / name).resolve())
        return all(any(folder in end.parents for folder in folders) for end in ends)


def make_drive(root, draw):
    def made_up():
        return "".join(draw.choice("bdfgklmnprstvz") + draw.choice("aiou") for _ in range(4))

    def sentence(*words):
        return (
            f"The {draw.choice(SHARED)} {' '.join(words)} is {draw.randrange(99)} {' '.join(draw.sample(SHARED, 2))}."
        )

    files, texts = {}, {}
    for folder in FOLDERS:
        for form in draw.sample(["prose", "table", "policy"], 2):
            own = {kind: made_up() for kind in ("title", "word", "secret")}
            body = " ".join(
                [sentence(own["word"].title(), own["secret"]), *(sentence() for _ in range(draw.randrange(9)))]
            )
            name = f"{folder}/{own['title']}.{'csv' if form == 'table' else 'md'}"
            texts[name] = {
                "prose": f"# {own['word']}\n\n{body}\n",
                "table": f"Item,Owner\n{draw.choice(SHARED)},{own['word']}\n{draw.choice(SHARED)},{own['secret']}\n",
                "policy": f"# Policy\n\nVersion {draw.randrange(9)} of the leave policy. {body}\n",
            }[form]
            files[name] = own
    write_files(root, texts)
    for folder in FOLDERS:  # A copy, a near copy and a link, each of a file from elsewhere.
        copied, edited, target = draw.sample([name for name in texts if Path(name).parent != Path(folder)], 3)
        copy, near, title = f"{folder}/{Path(copied).name}", f"{folder}/{Path(edited).name}", made_up()
        write_files(root, {copy: texts[copied], near: texts[edited].replace(".", "!")})
        files |= {copy: files[copied], near: files[edited]}
        (root / (name := f"{folder}/{title}{Path(target).suffix}")).symlink_to(root / target)
        files[name] = files[target] | {"title": title}
    keys = []
    for number, write in enumerate((True, False)):
        folders = [draw.choice([each, f"drive/{each}", str(root / each)]) for each in draw.sample(FOLDERS, number + 1)]
        keys.append({"name": f"key {number}", "key": made_up(), "folders": folders, "write": write})
    # A file outside whose path ends as that of the writing key's upload does.
    namesake = f"archive/drive/{keys[0]['folders'][0].removeprefix(f'{root}/').removeprefix('drive/')}/upload.txt"
    files[namesake] = {kind: made_up() for kind in ("title", "word", "secret")}
    write_files(root, {namesake: sentence(*files[namesake].values())})
    # Another, with a section of several passages, and with words that are one slip from those of every other file.
    slips = " ".join(f"{own['word']}x." for own in files.values())
    files["archive/long.md"] = {kind: made_up() for kind in ("title", "word", "secret")}
    write_files(root, {"archive/long.md": f"# Long\n\n{slips}" + "\n\nIt goes on and on." * 100})
    return Drive(root, files, keys)


class Trial:
    """One key before two servers: one with the whole drive, and one from which all else was removed."""

    def __init__(self, drive, key, whole, bare):
        self.drive, self.key, self.whole, self.bare = drive, key, whole, bare
        inside = [own for name, own in drive.files.items() if drive.opens(key, name)]
        self.inside = {word for own in inside for word in own.values()}
        self.outside = {word for own in drive.files.values() for word in own.values()} - self.inside
        self.ids = [document.document for document in whole.pipeline.documents()]
        self.spec = whole.get("/openapi.json", sent_by("all")).json
        self.tools = None
        self.seen, self.served, self.expected = set(), set(), {}

    def check(self, draw, rounds):
        routes = [(route.method, route.resource.canonical) for route in self.whole.routes if route.method != "HEAD"]
        reads = [read for name, read in inspect.getmembers(IndexView, inspect.isfunction) if name[0] != "_"]
        # These take or give row numbers, which differ between indexes. `find`, `about` and `mentioning` call them.
        reads = [read for read in reads if read.__name__ not in ("named", "opened_by", "source_of")]
        self.round = -1
        self.check_rare_cases(draw)
        for self.round in range(rounds):
            # Every third time, most words are as common as they would be in a large index.
            with patch.object(keywords, "CANDIDATE_BUDGET", 2 if self.round % 3 == 2 else 5000):
                for method, path in routes:
                    if not self.round or method != "GET" or "{" in path:
                        self.compare(method, *self.request(draw, method, path))
                for read in reads:
                    self.compare_read(draw, read)

    def check_rare_cases(self, draw):
        """What random requests seldom meet: a `where` or a name that matches only outside, common words, slips."""
        outside = draw.choice([name for name in self.drive.files if not self.drive.opens(self.key, name)])
        self.compare("POST", "/search", {"question": "leave", "where": str(self.drive.root / outside)})
        self.compare("PUT", quote(f"/documents/{self.own_upload(draw)}"), "Uploaded words.")
        with patch.object(keywords, "CANDIDATE_BUDGET", 2):
            first, second = self.on_both(weigh_common_words)
        assert first == second, "common words"
        for read in (
            lambda view: [view.respelt(f"{word}x") for word in sorted(self.inside | self.outside)],
            lambda view: [(view.extents(each, 0), view.with_line(each, "", 9)) for each in self.ids],
            lambda view: view.find([Query(f"{word} policy") for word in sorted(self.outside)]),
        ):
            first, second = (without_rounding(repr(found)) for found in self.on_both(read))
            assert first == second, "a read of everything"

    def own_upload(self, draw):
        return f"{draw.choice(self.key['folders']).replace(str(self.drive.root), 'drive')}/upload.txt"

    def compare(self, method, path, body):
        """An upload is removed again, so that each request meets the same index."""

        def reply(client):
            headers = sent_by(self.key["key"])
            got = client.call(method, path, body, headers | {"If-None-Match": "*"})
            if got.status >= 500:
                raise RuntimeError(got.text)
            if method == "PUT" and got.status == 200:
                client.call("DELETE", path, None, headers)
            text = CHANGING.sub("", got.text).replace(str(client.pipeline.settings.index), "INDEX")
            return got.status, got.headers["Ragserve-Warning"], without_rounding(text)

        got, sent = reply(self.whole), f"{method} {path} {body} {self.round}"
        words = set(re.findall("[a-z]+", got[2].lower()))
        assert not {word for word in words & self.outside if word not in sent.lower()}, sent
        self.seen |= words & self.inside
        self.served |= {path} if got[0] == 200 and '"isError":true' not in got[2] else set()
        if sent not in self.expected:
            self.expected[sent] = reply(self.bare)
        assert got == self.expected[sent], sent

    def compare_read(self, draw, read):
        """No route takes every argument of every read, so each is also tried by itself."""
        values = self.values(draw)
        values |= {"text": values["word"], "queries": [Query(values["question"], mode=values["mode"])]}
        values |= {"limit": 20, "positions": [0, 1], "opening": "", "document": draw.choice(self.ids)}
        values |= {"position": 0, "openings": draw.random() < 0.5, "examples": {"some": ("words",)}}
        parameters = list(inspect.signature(read).parameters.values())[1:]
        arguments = {each.name: values[each.name] for each in parameters if each.default is each.empty}
        first, second = self.on_both(lambda view: re.sub(r"0x\w+", "", repr(read(view, **arguments))))
        assert without_rounding(first) == without_rounding(second), f"{read.__name__} {arguments}"

    def on_both(self, read):
        scope = Scope.of(*(self.drive.root / folder.removeprefix("drive/") for folder in self.key["folders"]))
        for client in (self.whole, self.bare):
            with client.pipeline.parts.knowledge().view(scope) as view:
                yield read(view)

    def values(self, draw):
        """Something for each parameter, by its name. It is as likely to concern a file outside as one inside."""
        is_inside = draw.random() < 0.5
        name = draw.choice([name for name in self.drive.files if self.drive.opens(self.key, name) == is_inside])
        own, folder = self.drive.files[name], str(Path(name).parent)
        slips = {"slip": own["word"][:-1], "title_slip": own["title"][:-1], "Word": own["word"].title()}
        question, earlier = (
            each.format(**own, **slips, shared=draw.choice(SHARED)) for each in draw.sample(QUESTIONS, 2)
        )
        history = draw.choice(
            [[], [], [{"role": "user", "content": earlier}, {"role": "assistant", "content": "Yes."}]]
        )
        names = [name, f"drive/{name}", str(self.drive.root / name), draw.choice(self.ids), f"hr/../{name}"]
        return {
            "word": own["word"],
            "question": question,
            "history": history,
            "documents": [earlier, question],
            "messages": [*history, {"role": "user", "content": question}],
            "fields": [{"name": "it", "question": question, "type": "yes/no"}],
            "model": "ragserve",
            "rating": "up",
            "name": draw.choice(names),
            "document": draw.choice(names),
            "where": draw.choice(
                [None, None, None, "*", folder, ["*.md", folder], "../*", f"{self.drive.root}/{folder}"]
            ),
            "mode": draw.choice(["hybrid", "keyword", "dense"]),
            "top_k": draw.choice([None, None, 50]),
            "stream": draw.random() < 0.3,
        }

    def request(self, draw, method, path):
        values = self.values(draw)
        content = self.spec["paths"].get(path, {}).get(method.lower(), {}).get("requestBody", {}).get("content", {})
        body = "Uploaded words." if method == "PUT" else None
        if method in ("PUT", "DELETE"):
            own = self.own_upload(draw)
            values["name"] = draw.choice([own, f"other/{own}", f"{own}/../../../other/upload.txt", values["name"]])
        elif path == "/mcp" and method == "POST":
            call = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
            self.tools = self.tools or self.whole.post(path, call, sent_by("all")).json["result"]["tools"]
            tool = self.tools[self.round % len(self.tools)]
            arguments = filled(tool["inputSchema"], values)
            body = call | {"method": "tools/call", "params": {"name": tool["name"], "arguments": arguments}}
        elif "application/json" in content:
            name = content["application/json"]["schema"]["$ref"].rpartition("/")[2]
            body = filled(self.spec["components"]["schemas"][name], values)
        return re.sub(r"\{\w+\}", lambda _: quote(values["name"]), path), body


def weigh_common_words(view):
    index = view._keywords
    for word in SHARED:  # In so small an index, the estimate of a common word's passages is exact.
        assert index._estimate(keywords.quoted(word)) == len(index.holders(word, 1000)), word
    return [index.search([word], 50, None, ()) for word in SHARED]


def sent_by(key):
    return {"Authorization": f"Bearer {key}", "Content-Type": "application/json", "Accept": "application/json"}


def filled(schema, values):
    """A required field that has no value of its own is given the question."""
    required = dict.fromkeys(schema.get("required", ()), values["question"])
    return required | {name: values[name] for name in schema.get("properties", ()) if values.get(name) is not None}


def without_rounding(text):
    return re.sub(r"\d+\.\d{4,}(e-\d+)?", lambda number: f"{float(number[0]):.3f}", text)


def make_trials(root, seed, stack):
    drive = make_drive(root / "drive", random.Random(seed))
    settings = {"keys": drive.keys, "api_key": "all"}
    whole = stack.enter_context(modelless(root / "whole", drive.root, **settings))
    trials = []
    for key in drive.keys:
        shutil.copytree(root / "whole", root / key["key"])
        bare = stack.enter_context(modelless(root / key["key"], **settings))
        bare.pipeline.remove(*(drive.root / name for name in drive.files if not drive.opens(key, name)))
        trials.append(Trial(drive, key, whole, bare))
    for folder in FOLDERS:  # Someone else's uploads.
        whole.call("PUT", quote(f"/documents/other/{folder}/upload.txt"), "Other words.", sent_by("all"))
    return trials


@pytest.mark.parametrize("seed", SEEDS)
def test_no_route_tells_a_key_anything_from_outside_its_folders(tmp_path, seed):
    with ExitStack() as stack:
        for trial in make_trials(tmp_path.resolve(), seed, stack):
            trial.check(random.Random(seed), ROUNDS)
            assert len(trial.seen) > len(trial.inside) / 2
            assert trial.served >= {path for path, methods in trial.spec["paths"].items() if "post" in methods}
