import asyncio
import re
import shutil
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import pytest

import ragserve
from harness.client import until
from ragserve import BudgetError, CancelledError, GeneratorError, KnowledgeBaseError, RagPipeline, UsageError
from ragserve.compression import kept_text
from ragserve.errors import ModelError
from ragserve.generation.scheduling import scheduler
from ragserve.records import EVERYTHING
from tests.handbook import MODEL, write_handbook

LEAVE, HOTEL = "How long is parental leave?", "What is the hotel limit?"


@pytest.fixture(scope="module")
def rag(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipeline")
    with RagPipeline(index=folder / "index", model=MODEL, max_tokens=16, max_context=512) as rag:
        rag.ingest(write_handbook(folder / "handbook"))
        yield rag


def test_an_answer_is_right_and_cites_what_the_model_read(rag):
    answer = rag.ask(LEAVE, keep=0.3)
    best = answer.sources[0]
    assert "26 weeks" in answer.text and best.source.endswith("leave.md")
    assert "26 weeks" in "".join(best.text[start:end] for start, end in best.kept)
    assert all(source.kept for source in answer.sources)
    assert 0 < answer.usage.kept_tokens < answer.usage.retrieved_tokens
    assert 0 < answer.timings.first_token_s <= answer.timings.total_s


def test_every_way_of_asking_gives_the_same_answer_even_inside_an_event_loop(rag):
    async def in_a_loop():
        return rag.ask(HOTEL, keep=1), await rag.ask_async(HOTEL, keep=1)

    stream = rag.stream(HOTEL, keep=1)
    texts = {"".join(stream), stream.answer.text, *(answer.text for answer in asyncio.run(in_a_loop()))}
    texts.add(rag.ask_many([LEAVE, HOTEL], keep=1)[1].text)
    assert len(texts) == 1 and "140" in texts.pop()


def test_a_later_question_is_retrieved_while_an_earlier_one_generates_and_then_joins_its_batch(rag, monkeypatch):
    # Whether a prompt should wait for an answer that is likely to end soon depends on this machine's measured speed.
    monkeypatch.setattr(scheduler, "prefill_budget", lambda waiting, decoding, upstream, room, costs: room)
    generating, retrieved, batch_sizes = threading.Event(), threading.Event(), []

    def hold_generation(text):
        generating.set()
        assert retrieved.wait(60)

    first = rag.submit("Write a long story.", retrieve=False, on_text=hold_generation, max_tokens=300)
    assert generating.wait(60)
    second = rag.submit(
        HOTEL,
        on_sources=lambda sources: retrieved.set(),
        on_text=lambda text: batch_sizes.append(rag.status().backlog.generating),
    )
    assert second.result(120).sources and batch_sizes[0] == 2
    first.cancel()


def test_a_follow_up_finds_the_conversations_subject(rag):
    history = [{"role": "user", "content": "What is the hotel limit?"}, {"role": "assistant", "content": "140 euros."}]
    answer = rag.ask("How much is it?", history=history, max_tokens=1)
    assert answer.sources[0].source.endswith("travel.md") and "hotel" in " ".join(answer.explanation.searches)
    assert rag.search("How much is it?", history=history)[0].source.endswith("travel.md")


def test_an_answers_sentences_are_tied_to_its_sources(rag):
    answer = rag.ask(LEAVE)
    first = answer.citations[0]
    assert "26 weeks" in answer.text[first.start : first.end]
    assert [Path(answer.sources[index].source).name for index in first.sources] == ["leave.md"]
    assert len(answer.explanation.reasons) == len(answer.sources)


def test_with_seven_others_waiting_each_question_still_gets_what_context_gives(rag):
    questions = [
        LEAVE,
        HOTEL,
        "Summarise office.md",
        "Thanks!",
        "Which documents do you have?",
        "Who painted Guernica?",
    ]
    questions += ["When does the office open, and what is the hotel limit?", "Where do bicycles go?"]
    answers = rag.ask_many(questions, max_tokens=1)
    for question, answer in zip(questions, answers, strict=True):
        needed = rag.context(question, max_tokens=1)
        assert [source.source for source in answer.sources] == [source.source for source in needed]
        assert all(kept_text(a) in (kept_text(b), b.text) for a, b in zip(answer.sources, needed, strict=True))
    assert [bool(answer.usage.prompt_tokens) for answer in answers] == [True] * 3 + [False] * 3 + [True] * 2


def test_when_nothing_is_relevant_the_answer_says_so_and_cites_nothing(rag):
    stream = rag.stream("Who painted Guernica?")
    assert "Nothing in the documents" in "".join(stream)
    assert stream.answer.sources == ()


def test_history_that_does_not_fit_is_dropped_and_reported_and_an_oversize_question_is_refused(rag):
    history = [{"role": role, "content": "and so on " * 70} for role in ("user", "assistant") * 2]
    answer = rag.ask(LEAVE, history=history, max_tokens=1, where="*leave.md")
    assert "earliest messages" in answer.warnings[0] and answer.usage.prompt_tokens < 512
    with pytest.raises(UsageError, match="shorten it"):
        rag.ask(LEAVE * 200)


def test_a_stop_string_ends_the_answer_and_a_seed_repeats_it(rag):
    stopped = rag.ask(LEAVE, stop="weeks", keep=1)
    assert stopped.text.endswith("26 ") and stopped.finish_reason == "stop"
    texts = [rag.ask(LEAVE, temperature=2, seed=seed, max_tokens=6, keep=1).text for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


def test_leaving_a_stream_frees_its_pages(rag):
    for _ in rag.stream(LEAVE, max_tokens=300, temperature=2, seed=0):
        break
    rag.ask(LEAVE, max_tokens=1)
    assert rag.status().kv_pages_in_use == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda rag: rag.ask(" "), "question is empty"),
        (lambda rag: rag.ask(LEAVE, topk=3), "did you mean top_k"),
        (lambda rag: rag.ask(LEAVE, history=["hello"]), "each entry of history"),
        (lambda rag: rag.ask_many(LEAVE), "list of questions"),
        (lambda rag: rag.ingest("no/such/folder"), "does not exist"),
        (lambda rag: rag.search(LEAVE, mode="fuzzy"), "hybrid, dense or keyword"),
    ],
)
def test_a_mistake_is_named(rag, call, message):
    with pytest.raises(UsageError, match=message):
        call(rag)


def test_asking_without_an_index_says_to_ingest_and_creates_nothing(tmp_path):
    with RagPipeline(index=tmp_path / "none") as rag, pytest.raises(KnowledgeBaseError, match="ingest"):
        rag.ask(LEAVE)
    assert not (tmp_path / "none").exists()


def test_a_small_budget_is_refused_with_the_smallest_that_would_do(rag):
    with (
        RagPipeline(index=rag.settings.index, model=MODEL, ram="200MiB") as small,
        pytest.raises(BudgetError, match=r"would do is \d+MiB"),
    ):
        small.load()


def test_a_dead_generator_fails_what_is_pending_and_says_so_and_closing_ends_everything(rag, monkeypatch):
    with RagPipeline(index=rag.settings.index, model=MODEL) as other:
        other.load()

        def lose_the_weights(runner, chunks, split):
            raise ModelError("the file has gone")

        monkeypatch.setattr("ragserve.generation.running.runner.DeviceRunner.run", lose_the_weights)
        for _ in range(2):
            with pytest.raises(GeneratorError, match="the file has gone"):
                other.ask(LEAVE)
        assert "the file has gone" in other.status().failure
    with pytest.raises(CancelledError):
        other.ask(LEAVE)


def test_a_light_question_and_a_search_pass_a_heavy_question_and_leaving_stops_it(rag, monkeypatch):
    rag.load()
    score, scoring = rag.parts.score, threading.Event()

    def endless_if_asked(pairs, check):
        while "endless" in pairs[0][0]:
            scoring.set()
            score(pairs, check)
        return score(pairs, check)

    monkeypatch.setattr(rag.parts, "score", endless_if_asked)
    heavy = rag.submit(f"{LEAVE} It seems endless.", top_k=100)
    assert scoring.wait(60)
    searching = rag.lookups.in_turn(EVERYTHING, lambda lookups: lookups.matches(HOTEL, 100, "hybrid", {}))
    assert asyncio.run(searching).sources[0].source.endswith("travel.md")
    assert rag.submit(HOTEL, max_tokens=1).result(60).sources and rag.status().backlog.retrieving == 1
    with pytest.raises(UsageError, match="longer than"):  # A refusal does not wait its turn among the heavy.
        rag.submit("word " * 100_000).result(60)
    heavy.cancel()
    assert rag.status().backlog.retrieving == 0
    until(lambda: not any(rag.status().leased_bytes.values()))


def test_a_missing_index_and_dead_retrieval_are_each_logged_and_named(rag, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("ragserve.pipeline.stage.INDEX_CHECK_S", 0)
    with RagPipeline(index=shutil.copytree(rag.settings.index, tmp_path / "index"), model=MODEL) as other:
        other.load()
        (tmp_path / "index").rename(tmp_path / "moved")
        until(lambda: "there is no index" in (other.status().failure or ""))
        assert other.status().failed == "index" and "The index cannot be read" in caplog.text
        (tmp_path / "moved").rename(tmp_path / "index")
        until(lambda: other.status().failure is None)
        other.parts.knowledge().index.shape = lambda: 1 / 0
        until(lambda: other.status().failure)
        for _ in range(3):
            with pytest.raises(GeneratorError, match="retrieval has stopped"):
                other.ask(LEAVE)
        assert (other.status().failed, other.status().backlog.retrieving) == ("retrieval", 0)
        assert "ZeroDivisionError" in caplog.text


def test_first_callers_at_once_load_the_scorer_once(monkeypatch):
    load = Mock(side_effect=lambda *arguments: time.sleep(0.2) or (lambda pairs, check: [0.0]))
    monkeypatch.setattr("ragserve.pipeline.parts.load_scorer", load)
    with RagPipeline() as other, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(other.parts.score, [[("question", "text")]] * 4)) == [[0.0]] * 4 and load.call_count == 1


def test_closing_stops_an_ingest_and_lets_go_of_the_models(tmp_path):
    (tmp_path / "long.txt").write_text(" ".join(f"Depot {n} stores salt." for n in range(200_000)))
    other = RagPipeline(index=tmp_path / "index", model=MODEL, max_context=512)
    other.load()
    held = [
        weakref.ref(part) for part in (other.parts.running.generator.engine, other.parts.chat(), other.parts._scorer())
    ]
    with ThreadPoolExecutor(1) as pool:
        ingest = pool.submit(other.ingest, tmp_path / "long.txt")
        until(lambda: other.memory.taken["ingest"])
        other.close()
        assert not any(other.memory.taken.values()) and isinstance(ingest.exception(60), CancelledError)
    assert [part() for part in held] == [None] * 3


def test_the_readmes_example_runs(tmp_path, monkeypatch, capsys):
    readme = (Path(ragserve.__file__).parents[1] / "README.md").read_text(encoding="utf-8")
    write_handbook(tmp_path / "handbook")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAGSERVE_MODEL", MODEL)
    monkeypatch.setenv("RAGSERVE_MAX_TOKENS", "16")
    exec(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1], {})
    assert re.search(r"26 weeks.*leave\.md", capsys.readouterr().out, re.DOTALL)
