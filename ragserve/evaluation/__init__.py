"""Scores retrieval and answers against a data set, and replays load against a pipeline or a server."""

from ragserve.evaluation.arrivals import burst, poisson, steady, trace
from ragserve.evaluation.client import bench
from ragserve.evaluation.load import LoadReport, Outcome, Summary, replay
from ragserve.evaluation.metrics import Interval, Ratio, contains_answer, paired_interval, paired_ratio
from ragserve.evaluation.quality import (
    Quality,
    answer_in_context,
    context_words,
    evaluate,
    facts_in_context,
    open_dataset,
)
from ragserve.evaluation.questions import Question, read_questions

__all__ = [
    "Interval",
    "LoadReport",
    "Outcome",
    "Quality",
    "Question",
    "Ratio",
    "Summary",
    "answer_in_context",
    "bench",
    "burst",
    "contains_answer",
    "context_words",
    "evaluate",
    "facts_in_context",
    "open_dataset",
    "paired_interval",
    "paired_ratio",
    "poisson",
    "read_questions",
    "replay",
    "steady",
    "trace",
]
