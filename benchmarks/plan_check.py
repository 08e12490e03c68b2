"""What `ragserve plan` predicts with no profile, against a real server with the same settings.

Questions are asked one at a time, and then others in bursts. The plan's own figure is for one fact, as in nq-open.
"""

import json
import subprocess
from pathlib import Path
from statistics import fmean
from typing import Any
from urllib.request import urlopen

from benchmarks.saved import load_results, save_results
from benchmarks.served import figures, parser_for, serving
from harness.servers import ragserve
from ragserve.evaluation.load import bench, burst
from ragserve.evaluation.questions import Question, read_questions

USERS = 4
_MEANS = ("mean_s", "first_token_s", "prompt_tokens", "completion_tokens")


def measured(url: str, questions: list[Question], users: int) -> dict[str, float]:
    """The means over all the questions, of which so many are asked at once."""
    rows = [figures(bench(url, questions[at : at + users], burst(users))) for at in range(0, len(questions), users)]
    return {name: fmean(row[name] for row in rows) for name in _MEANS}


def compare(index: Path, questions: list[Question], count: int, settings: dict[str, str]) -> dict[str, Any]:
    flags = [f"--{name}={value}" for name, value in settings.items()]
    plan = json.loads(subprocess.check_output(ragserve("plan", "--index", index, "--users", USERS, "--json", *flags)))
    with serving(index, questions[-1], **settings) as child:
        alone = measured(child.url, questions[:count], 1)
        with urlopen(f"{child.url}/status") as response:
            layers = json.load(response)["plan"]["layers"]
        at_once = measured(child.url, questions[count : 2 * count], USERS)
    return {
        "plan": {name: plan[name] for name in ("layers", "prompt_tokens", "output_tokens", "outlooks")},
        "served_layers": layers,
        **{
            f"{outlook['users']} at once": row | {"predicted_over_measured": outlook["one_fact_s"] / row["mean_s"]}
            for outlook, row in zip(plan["outlooks"], (alone, at_once), strict=True)
        },
    }


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("index", type=Path, help="an index of the data set")
    parser.add_argument("model")
    parser.add_argument("--ram")
    parser.add_argument("--bursts", type=int, default=3, help=f"of {USERS} questions; as many are also asked alone")
    arguments = parser.parse_args()
    settings = {"model": arguments.model} | ({"ram": arguments.ram} if arguments.ram else {})
    questions = read_questions(arguments.dataset / "queries.jsonl")
    result = compare(arguments.index, questions, USERS * arguments.bursts, settings)
    print(json.dumps(result, indent=1))
    name = f"{Path(arguments.model).name}, in {arguments.ram or 'all the RAM'}"
    save_results("plan_check", load_results("plan_check") | {name: result})


if __name__ == "__main__":
    main()
