"""The commands and their flags. A setting's flag and help come from its field in `Settings`."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from ragserve import __version__
from ragserve.config import QuestionSettings, Settings, suggestion
from ragserve.errors import UsageError
from ragserve.paths import at_home

_FLAGS = [name for name in Settings.model_fields if name not in ("keys", "profile")]  # Those two are tables.
_COMMON_SETTINGS, _SERVER_SETTINGS = _FLAGS[: _FLAGS.index("docs")], _FLAGS[_FLAGS.index("docs") :]
_INDEX_SETTINGS = ("index", "embedder", "ram")
_READ_SETTINGS = ("exclude", "encoding")
_REPEATABLE = ("stop", "exclude", "where", "docs")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser, commands = build_parser()
    if argv and not argv[0].startswith("-") and argv[0] not in commands:
        parser.error(f"there is no command {argv[0]!r}{suggestion(argv[0], commands)}")
    arguments, unknown = parser.parse_known_args(argv)
    if arguments.command == "key" and unknown:  # argparse gives up on an optional NAME at the first flag.
        arguments, unknown = commands["key"].parse_known_intermixed_args(argv[1:], argparse.Namespace(command="key"))
    if unknown:
        command, flag = commands[arguments.command], unknown[0].partition("=")[0]
        flags = command._option_string_actions
        hint = suggestion(flag, flags) if flag.startswith("-") else "; put quotes around words that belong together"
        command.error(f"{flag!r} is not an argument of {arguments.command}{hint}")
    return arguments


def build_parser() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = _Parser(prog="ragserve", description="Answers questions about your documents, within a memory budget.")
    parser.add_argument("--version", action="version", version=f"ragserve {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str, settings: Sequence[str] = _COMMON_SETTINGS) -> argparse.ArgumentParser:
        own = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        own.add_argument("--json", action="store_true", help="Print one JSON value and nothing else")
        own.add_argument("--config", type=Path, metavar="FILE", help="A TOML file of settings")
        group = own.add_argument_group("settings (also RAGSERVE_NAME in the environment)")
        # Every command takes every common setting, so that one set of flags serves a whole script.
        for setting in dict.fromkeys([*settings, *_COMMON_SETTINGS]):
            _add_setting(group, setting, shown=setting in settings)
        return own

    def add_mode(own: argparse.ArgumentParser) -> None:
        own.add_argument("--mode", choices=("hybrid", "dense", "keyword"), default="hybrid", help="How to search")

    def add_url(own: argparse._ActionsContainer) -> None:
        own.add_argument("--url", help="Use this running server, such as http://127.0.0.1:8000, and load nothing")

    ingest = command("ingest", "Bring the index in line with files and folders", [*_INDEX_SETTINGS, *_READ_SETTINGS])
    ingest.add_argument("paths", nargs="*", metavar="PATH", help="Default: all that the index remembers")
    ingest.add_argument("--dry-run", action="store_true", help="List what would change, and change nothing")
    ingest.add_argument(
        "--force", action="store_true", help="Check every file afresh, and remove what is missing, however much"
    )
    command("remove", "Drop documents from the index", ["index"]).add_argument("paths", nargs="+", metavar="PATH")
    command("info", "List and verify what the index holds", ["index"])
    backup = command("backup", "Copy the index and its uploads, even while they are being served", ["index"])
    backup.add_argument("destination", metavar="FOLDER", help="A new or empty folder")
    reembed = command("reembed", "Change the index's embedder, from its stored passages", ["index"])
    reembed.add_argument("new_embedder", metavar="MODEL", help="A Hub name or a local folder")

    search = command(
        "search", "Show the sentences that best match a question", [*_INDEX_SETTINGS, "top_k", "where", "api_key"]
    )
    search.add_argument("question", metavar="QUESTION")
    add_mode(search)
    add_url(search)

    ask = command("ask", "Answer a question, and list its sources", [*_COMMON_SETTINGS, "api_key"])
    ask.add_argument("question", metavar="QUESTION")
    ask.add_argument("--schema", type=_json_in, metavar="FILE", help="Answer in JSON that fits this JSON Schema")
    ask.add_argument("--explain", action="store_true", help="Show what was searched for, what was kept and why")
    add_url(place := ask.add_mutually_exclusive_group())
    place.add_argument("--docs", action="append", metavar="PATH", help="Ingest this first")

    extract = command("extract", "Read the same fields from each document", [*_COMMON_SETTINGS, "api_key"])
    extract.add_argument(
        "--field",
        action="append",
        required=True,
        metavar="NAME[:TYPE]=QUESTION",
        help="TYPE is text (the default), integer, number, date, yes/no, or choices such as mutual|one-way",
    )
    extract.add_argument("--output", type=Path, metavar="FILE", help="A .csv or .xlsx file (default: the terminal)")
    add_url(extract)

    command("serve", "Serve the web page and the HTTP API", [*_SERVER_SETTINGS, *_COMMON_SETTINGS])

    key = command("key", "Make, list or withdraw keys; a running server follows", ["index", "keys_file"])
    key.add_argument("action", choices=("add", "list", "remove"))
    key.add_argument("name", nargs="?", metavar="NAME", help="Whose key it is")
    key.add_argument("--folder", action="append", default=[], help="A folder that it opens, or '*' for all; repeatable")
    key.add_argument("--write", action="store_true", help="Let it upload and remove")

    mcp = command("mcp", "Serve tools for an agent over standard input and output", [*_COMMON_SETTINGS, "api_key"])
    add_url(place := mcp.add_mutually_exclusive_group())
    place.add_argument("--key-name", metavar="NAME", help="Open only the folders of this key in --config")

    plan = command("plan", "Show what would go where, and how fast it would be")
    plan.add_argument(
        "--hardware", metavar="CARD", help="Plan for a card such as rtx3060, or a machine that a TOML file describes"
    )
    plan.add_argument("--users", type=int, metavar="N", help="People who ask at the same moment (default: 4)")

    profile = command("profile", "Measure this machine, pick a configuration, and write a file for --config")
    profile.add_argument("--rate", type=float, metavar="R", help="Requests a second to tune for (default: 60%% load)")
    profile.add_argument("--output", type=Path, default="ragserve.toml", metavar="FILE", help="Default: %(default)s")
    profile.add_argument("--questions", type=Path, metavar="FILE", help="Typical questions (default: from the index)")

    evaluate = command("eval", "Score a BEIR folder, or a file of questions against the index")
    evaluate.add_argument("dataset", type=Path, metavar="DATASET")
    evaluate.add_argument("--limit", type=int, metavar="N", help="Score the first N questions")
    evaluate.add_argument("--retrieval-only", action="store_true", help="Load no generator")
    add_mode(evaluate)

    bench = command("bench", "Replay load against a running server", ["api_key", *QuestionSettings.model_fields])
    bench.add_argument("questions", type=Path, metavar="QUESTIONS")
    bench.add_argument("--url", required=True, help="The server, such as http://127.0.0.1:8000")
    bench.add_argument(
        "--rate", type=float, metavar="R", help="Poisson arrivals a second, or the rate to scale a trace to"
    )
    schedule = bench.add_mutually_exclusive_group()
    schedule.add_argument("--burst", type=int, metavar="N", help="N requests at once (the default, with 8)")
    schedule.add_argument("--trace", type=Path, metavar="CSV", help="Arrival times from a file")
    bench.add_argument("--limit", type=int, default=60, metavar="N", help="Arrivals of a rate or trace (default: 60)")
    return parser, dict(commands.choices)


def _json_in(given: str) -> Any:
    try:
        return json.loads(given if given.lstrip().startswith("{") else at_home(given).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"{error}; give a JSON file, or the JSON itself") from error


def _add_setting(group: argparse._ArgumentGroup, name: str, shown: bool) -> None:
    field, flag = Settings.model_fields[name], "--" + name.replace("_", "-")
    default = "" if field.default is False or field.default in (None, ()) else f" (default: {field.default})"
    text = f"{field.description}{default}".replace("%", "%%") if shown else argparse.SUPPRESS
    if field.annotation is bool:
        group.add_argument(flag, action="store_true", default=None, help=text)
    else:
        group.add_argument(flag, action="append" if name in _REPEATABLE else "store", metavar="VALUE", help=text)
