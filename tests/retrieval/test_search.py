import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ragserve.records import EVERYTHING, Query
from ragserve.retrieval import keywords
from ragserve.retrieval.fence import Fence
from ragserve.retrieval.keywords import KeywordIndex

MODES = ["hybrid", "dense", "keyword"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("count", [0, 1, 3])
def test_fewer_passages_than_top_k_are_all_returned(library, count, mode):
    texts = [f"Tea is served at {hour}." for hour in range(count)]
    for hour, text in enumerate(texts):
        library.write(f"{hour}.txt", text)
    library.ingest()
    assert sorted(library.texts("tea", mode=mode)) == texts


def test_a_source_carries_its_path_title_and_page(library):
    path = library.write("r.jsonl", '{"title": "Cats", "text": "They purr."}\n{"title": "Dogs", "text": "They bark."}')
    library.ingest()
    source = library.search("dogs")[0]
    assert (source.source, source.title, source.page, source.text) == (str(path), "Dogs", 2, "They bark.")


@pytest.mark.parametrize("mode", MODES)
def test_a_copied_file_is_one_hit(library, mode):
    original = library.write("policy.txt", "Refunds take 30 days.")
    library.write("other.txt", "Refunds go to your card.")
    (library.docs / "backup").mkdir()
    for name in ("backup/policy.txt", "policy (copy).txt"):
        shutil.copy(original, library.docs / name)
    library.ingest()
    assert sorted(library.texts("refunds", mode=mode)) == ["Refunds go to your card.", "Refunds take 30 days."]


def test_a_paragraph_shared_by_two_drafts_is_one_hit(library):
    shared = library.paragraphs(1)[0]
    for version in (1, 2):
        library.write(f"draft-{version}.txt", shared, *library.paragraphs(1, topic=version))
    library.ingest()
    assert library.texts(shared).count(shared) == 1


def test_equal_short_texts_under_different_headings_stay_apart(library):
    library.write("cars.md", "# Roadster", "Price on request.", "# Van", "Price on request.")
    library.ingest()
    assert len({source.title for source in library.search("price")}) == 2


@pytest.mark.parametrize("question", ["INV-2024-0042", "Which invoice total is due for inv-2024-0042, please?"])
def test_a_reference_number_finds_its_invoice_among_near_copies(library, question):
    for number in range(200):
        remark = "Sent late, with a long apology from the accounts office." if number == 42 else "Total due."
        library.write(f"{number}.txt", f"Invoice INV-2024-{number:04}. {remark}")
    library.write("decoy.txt", "Which invoice total is due for 0042, please? INV 2024")
    library.ingest()
    assert "INV-2024-0042" in library.texts(question)[0]


@pytest.mark.parametrize(
    ("text", "question"),
    [
        ("The budget is small.", "what's the budget?"),
        ("The budget is small.", 'budget AND (NOT "x* NEAR: ^-'),
        ("我们的数据库每天晚上备份。", "数据库"),
        ("我们的数据库每天晚上备份。", "什么时候备份？"),
        ("公司有一只猫在办公室。", "猫"),
        ("新しいPostgreSQLデータベースを使います。", "postgresql"),
        ("데이터베이스는 매일 백업됩니다.", "데이터베이스"),
        ("ฐานข้อมูลสำรองทุกคืน", "ข้อมูล"),
        ("डेटाबेस का बैकअप रोज़ होता है", "बैकअप"),
        ("The final report.", "ﬁnal"),
        ("El año pasado la reunión fue en Málaga.", "año"),
        ("El año pasado la reunión fue en Málaga.", "MALAGA"),
        ("İstanbul ofisi.", "İstanbul"),
        ("Employees are running late.", "employee runs"),
        ("Call parse_config first.", "parse_config()"),
        ("To be or not to be.", "to be"),
        ("Ο ΛΟΓΑΡΙΑΣΜΟΣ έκλεισε.", "λογαριασμός"),
        ("Счёт оплачен.", "счет"),
        ("الْمَدْرَسَةُ بَعِيدَةٌ", "المدرسه"),
        ("שָׁלוֹם לכולם", "שלום"),
        ("Der Fußweg ist frei.", "FUSSWEG"),
        ("KIRMIZI kapı", "kırmızı"),
        ("Biuro we Wrocławiu.", "wroclawiu"),
        ("Kontor i Tromsø.", "tromso"),
        ("def loadCustomerOrders(): pass", "customer order"),
        ("Load the customer orders.", "customerOrders"),
        ("Part AB-1234-X is sold out.", "ab1234x"),
        ("Part AB1234 is sold out.", "AB-1234"),
        ("Part AB1234 is sold out.", "ab 1234"),
        ("Ring 020 7946 0018.", "02079460018"),
        ("Join the wi-fi.", "wifi"),
    ],
)
def test_a_word_is_found_as_people_type_it(library, text, question):
    library.write("1.txt", text)
    library.write("2.txt", "Unrelated words. 其他内容。")
    library.ingest()
    assert library.texts(question, mode="keyword") == [text]


def test_a_ligature_in_a_document_is_found_by_its_letters(library):
    library.write("1.txt", "The ﬁnal report.")
    library.ingest()
    assert library.texts("final", mode="keyword") == ["The final report."]


def test_no_question_or_filter_is_read_as_syntax(library):
    library.write("a.txt", "The budget is small.")
    library.ingest()
    awkward = st.text(st.sampled_from("\"'*^:-+(){}[]\\\0\ud800\u0301 aANDORE数%_?/~") | st.characters(), max_size=20)

    @settings(max_examples=150)
    @given(awkward, st.sampled_from(MODES))
    def check(noise, mode):
        assert library.texts(f"budget {noise}", mode=mode, where="*") == ["The budget is small."]
        assert library.texts(noise, mode=mode, where=noise) in ([], ["The budget is small."])

    check()


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("*.md", ["hr/2024/b.md", "notes [old].md"]),
        ("hr", ["hr/2024/b.md", "hr/a.txt"]),
        ("./hr/", ["hr/2024/b.md", "hr/a.txt"]),
        ("hr/**/*.txt", ["hr/a.txt"]),
        ("*/hr/*", ["hr/2024/b.md", "hr/a.txt"]),
        ("a.txt", ["chr/a.txt", "hr/a.txt"]),
        ("hr/[!2]*", ["hr/a.txt"]),
        ("notes [old].md", ["notes [old].md"]),
        ("{docs}/chr/*", ["chr/a.txt"]),
        ("/hr/*", []),
    ],
)
def test_where_selects_by_path(library, where, expected):
    for name in ("hr/a.txt", "hr/2024/b.md", "chr/a.txt", "notes [old].md"):
        library.write(name, f"Leave rules, number {len(name)}.")
    library.ingest()
    for mode in MODES:
        found = library.search("leave", mode=mode, where=where.format(docs=library.docs))
        assert sorted(source.source for source in found) == [str(library.docs / name) for name in expected]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("budget", [10, 5000])
def test_where_gives_top_k_though_better_matches_lie_outside(library, monkeypatch, mode, budget):
    monkeypatch.setattr(keywords, "CANDIDATE_BUDGET", budget)
    library.write("loud.txt", *(f"{'leave ' * 30}{number}" for number in range(80)))
    quiet = library.write("quiet.txt", *(f"leave {text}" for text in library.paragraphs(8)))
    library.ingest()
    assert [source.source for source in library.search("leave", mode=mode, where="quiet.txt")] == [str(quiet)] * 5


def test_a_filter_names_the_copy_that_it_selected(library):
    paths = [library.write(f"{folder}/note.txt", "Shared words.") for folder in ("one", "two")]
    library.ingest()
    found = library.index.search([Query("shared", where=folder) for folder in ("one", "two")])
    assert [sources[0].source for sources in found] == [str(path) for path in paths]


def test_a_common_word_costs_the_same_in_a_larger_corpus(library, monkeypatch):
    monkeypatch.setattr(keywords, "CANDIDATE_BUDGET", 20)
    library.write("needle.txt", "common needle")
    steps = []
    for part, count in enumerate([300, 1200]):
        library.write(f"{part}.txt", *(f"common {text}" for text in library.paragraphs(count, seed=part)))
        library.ingest()
        with library.index.index.readers.snapshot() as db:
            index, ticks = KeywordIndex(db, Fence(db, EVERYTHING)), []
            db.set_progress_handler(lambda ticks=ticks: ticks.append(1), 1)
            assert [len(index.search(terms, 5, None, ())) for terms in (["common"], ["common", "needle"])] == [5, 5]
            steps.append(len(ticks))
    assert steps[1] < 1.5 * steps[0]
    assert library.texts("common needle", mode="keyword")[0] == "common needle"


def test_common_words_still_rank(library, monkeypatch):
    monkeypatch.setattr(keywords, "CANDIDATE_BUDGET", 10)
    filler = iter(library.paragraphs(400))
    starts = ["annual x"] * 20 + ["report x"] * 20 + ["smith x"] * 5 + ["annual report", "smith report"]
    library.write("a.txt", *(f"{start} {next(filler)}" for start in ["x x"] * 150 + starts + ["x x"] * 150))
    library.ingest()
    assert library.texts("smith report", mode="keyword")[0].startswith("smith report")
    assert library.texts("annual report", mode="keyword")[0].startswith("annual report")


def test_a_common_word_alone_does_not_crowd_out_the_nearest_passages(library, monkeypatch):
    monkeypatch.setattr(keywords, "CANDIDATE_BUDGET", 10)
    library.write("a.txt", *(f"leave {text}" for text in library.paragraphs(100)))
    library.write("b.txt", *(f"{'leave ' * 15}{text[:100]}" for text in library.paragraphs(5, topic=1)))
    library.ingest()
    assert library.texts("leave") == library.texts("leave", mode="dense")


def test_only_hybrid_search_over_everything_may_find_nothing_relevant(library):
    library.write("a.txt", "Refunds take 30 days.")
    library.ingest()
    question = "Which volcano erupted near Naples?"
    assert library.search(question) == []
    assert library.search(question, mode="dense")
    assert library.search(question, where="a.txt")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("reciept", "receipt"), ("командировко", "командировка"), ("Martin", "Martina")],
)
def test_a_slip_is_respelt_only_for_a_caller_that_can_say_so(library, typed, meant):
    library.write("1.txt", f"See {meant}.")
    library.ingest()
    assert library.texts(typed, mode="keyword") == []
    with library.index.view(EVERYTHING) as view:
        assert view.respelt(f"the {typed}") == (f"the {meant}", {typed: meant})


@pytest.mark.parametrize("language", ["C", "C#", "C++", "F#"])
def test_languages_that_differ_by_a_symbol_stay_apart(library, language):
    for number, each in enumerate(["C", "C#", "C++", "F#", "F"]):
        library.write(f"{number}.txt", f"Written in {each}.")
    library.ingest()
    assert library.texts(language, mode="keyword") == [f"Written in {language}."]


@pytest.mark.parametrize("mode", ["hybrid", "keyword"])
def test_folder_and_file_names_are_searched_also_under_a_title(library, mode):
    for number in range(60):
        library.write(f"sites/plot{number}/lease.md", f"---\ntitle: Lease\n---\nThe rent is {number} pounds.")
    library.write(
        "sites/Quarry Bank/lease.md", "---\ntitle: Lease\n---\nThe rent is a peppercorn, paid when it is asked for."
    )
    library.write("sites/orchard.md", "---\ntitle: Lease\n---\nThe rent is a basket of apples every year.")
    library.ingest()
    assert library.search("rent for Quarry Bank", mode=mode)[0].name == "Quarry Bank/lease.md"
    assert library.search("orchard", mode=mode)[0].name == "orchard.md"


def test_near_copies_are_one_result_that_names_every_file(library):
    text = "The key to the shed hangs on the nail behind the water butt."
    names = {
        "a.txt": text,
        "b.txt": f"{text.upper()}\r\n",
        "c.txt": text.replace(" on ", "\non "),
        "d.txt": f"{text} Draft",
    }
    paths = {str(library.write(name, copy)) for name, copy in names.items()}
    library.ingest()
    [source] = library.search("shed key")
    assert {source.source, *source.also_in} == paths and len(source.also_in) == 3


@pytest.mark.parametrize("other", ["Staff may not park in bay 3.5.", "Staff may park in bay 35."])
def test_one_changed_word_makes_another_result(library, other):
    library.write("a.txt", "Staff may park in bay 3.5.")
    library.write("b.txt", other)
    library.ingest()
    assert len(library.search("park")) == 2
