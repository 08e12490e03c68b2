"""Replays load against a running server, through `POST /query` with streaming."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from ragserve.config import QuestionSettings, validated
from ragserve.evaluation.load import LoadReport, replay
from ragserve.evaluation.questions import Question
from ragserve.records import Progress, no_progress


def bench(
    url: str,
    questions: Sequence[Question],
    arrivals: Sequence[float],
    *,
    api_key: str | None = None,
    progress: Progress = no_progress,
    **question_settings: Any,
) -> LoadReport:
    """Like `replay`, against the server at `url`. Settings that are left out, or None, stay the server's own."""
    from ragserve.server.client import Client

    given = {name: value for name, value in question_settings.items() if value is not None}
    settings = validated(QuestionSettings, given).model_dump(exclude_unset=True)
    with Client(url, api_key) as client:
        submit = partial(client.submit, settings=settings)
        return replay(submit, questions, arrivals, progress, gpu_energy_j=client.gpu_energy_j)
