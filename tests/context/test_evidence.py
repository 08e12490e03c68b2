import os

import pytest

from ragserve.compression import kept_text
from ragserve.context import NOTHING_FOUND

STEPS = ["Turn the pump off.", "Shut both valves.", "Open the drain.", "Lift the lid.", "Rinse the basket.", "Log it."]
LONG_STEPS = [
    f"Move lever {n} to its rest, and wait until the lamp beside it has been steady for a minute." for n in range(20)
]
FEES = {"Alder Court": 120, "Beech House": 340, "Cedar Lodge": 560, "Elm Yard": 780, "Fir Wharf": 910, "Oak Mews": 95}
FOREIGN = ["Wann öffnet das Schwimmbad morgens?", "游泳池几点开门呢？", "Когда открывается бассейн?"]
ENGLISH_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


def numbered(steps):
    return "\n".join(f"{number}. {step}" for number, step in enumerate(steps, 1))


@pytest.fixture(scope="module")
def drive(make_drive):
    files = {
        "pool.md": f"# Pool\n\n## Emptying the filter\n\n{numbered(STEPS)}\n\n## Hours\n\nThe pool opens at six.",
        "boiler.txt": f"The boiler is grey.\n\nTo stop the boiler:\n\n{numbered(LONG_STEPS)}\n\nCoal is kept dry.",
        "lease.txt": "4.1 Rent is due on the first.\n\n4.2 Pets are allowed only as clause 9.3 sets out.\n\n"
        + "".join(f"5.{n} The tenant keeps window {n} of the building clean and in good repair.\n\n" for n in range(20))
        + "9.3 One animal of under ten kilos may be kept.\n\n9.4 Notices are sent by post.",
        "post.md": "Parcels are signed for by the Night Porter. Stamps are sold at the kiosk.",
        "people.csv": "Name,Job,Room\nAda Voss,Night Porter,12\nBen Ito,Gardener,14\nCy Lund,Cook,17\n"
        "Christopher Lee,Driver,19",
        "parking.md": "# Parking\n\nRevised and valid from May 2024.\n\n## Permits\n\nA parking permit costs 60 euros.",
        "parking-old.md": "# Parking\n\nValid from May 2019.\n\n## Permits\n\nA parking permit costs 45 euros.",
        "gate.txt": "The gate key hangs in the lodge.",
        "backup/gate copy.txt": "The gate key hangs in the lodge.\r\n",
    }
    files |= {f"tenants/{name}/terms.txt": f"The service charge is {fee} euros a month." for name, fee in FEES.items()}
    return make_drive(files)


def test_a_procedure_goes_whole_and_in_order(drive):
    assert numbered(STEPS) in drive.shown("How do I empty the pool filter?").replace("\n\n", "\n")
    assert drive.context("How do I empty the pool filter?").explanation.kind == "list"


@pytest.mark.parametrize("question", ["How do I stop the boiler?", "When is lever 17 of the boiler moved?"])
def test_a_procedure_goes_whole_across_passages_with_its_lead_in(drive, question):
    assert f"To stop the boiler:\n\n{numbered(LONG_STEPS)}" in drive.shown(question)
    assert len({source.position for source in drive.context(question).sources if source.name == "boiler.txt"}) > 1


def test_an_explicit_keep_or_top_k_is_a_limit_and_a_cut_list_is_reported(drive):
    limited = drive.context("How do I stop the boiler?", top_k=1)
    assert len(limited.sources) == 1 and "of a list in boiler.txt" in limited.warnings[0]
    share = drive.context("When does the pool open?", keep=0.3)
    assert 0 < sum(len(kept_text(source).split()) for source in share.sources) <= 0.3 * share.retrieved_tokens
    uncut = drive.context("When does the pool open?", keep=1, top_k=3).sources
    assert [kept_text(source) for source in uncut] == [source.text for source in uncut] and len(uncut) == 3


def test_only_what_bears_on_the_question_is_cited_and_a_small_passage_is_not_cut(drive):
    [source] = drive.context("Where are stamps sold?").sources
    assert kept_text(source) == source.text


def test_a_passage_that_plainly_answers_is_cut_to_its_sentences_and_their_exception(make_drive):
    filler = " ".join(
        f"The {thing} was painted in a colour that the committee chose." for thing in ("hall", "roof", "shed", "gate")
    )
    answer = "Parental leave lasts sixteen weeks. This does not hold for agency staff."
    handbook = make_drive(
        {"handbook.txt": f"These are our rules. {filler} {answer} {filler}", "other.txt": "Dogs stay out."}
    )
    [source] = handbook.context("How long does parental leave last?").sources
    assert kept_text(source) == answer
    assert handbook.context("What does the committee do?").sources[0].kept == ((0, len(source.text)),)


@pytest.mark.parametrize("joint", [", and w", "? W"])
def test_each_part_gets_its_own_evidence(drive, joint):
    shown = drive.shown(f"When does the pool open{joint}here does the gate key hang?")
    assert "opens at six" in shown and "in the lodge" in shown


@pytest.mark.parametrize(
    ("question", "tenants"),
    [
        ("What is the service charge for Cedar Lodge?", ["Cedar Lodge"]),
        ("service charge oak mews", ["Oak Mews"]),
        ("For Elm Yard, how much is the service charge?", ["Elm Yard"]),
        ("Compare the service charge of Elm Yard, Oak Mews and Fir Wharf", ["Elm Yard", "Fir Wharf", "Oak Mews"]),
        ("Which tenant has the highest service charge?", list(FEES)),
    ],
)
def test_a_folders_name_picks_its_document_and_reaches_the_model(drive, question, tenants):
    shown = drive.shown(question)
    assert all(f"{name}/terms.txt\nThe service charge is {FEES[name]}" in shown for name in tenants)
    assert drive.context(question).sources[0].name.split("/")[1] in tenants


@pytest.mark.parametrize(
    ("question", "absent"),
    [
        ("What is the service charge for Willow Grange?", "Willow Grange"),
        ("apple service charge", "apple"),
        ("service charge for zorvex", "zorvex"),
        ("What was the service charge for Elm Yard in 2017?", "2017"),
        ("Room of Christine Lee", "Christine Lee"),
        ("which room has christine lee", "christine lee"),
        ("Which room has Ada Lund?", "Ada Lund"),
    ],
)
def test_a_name_that_the_context_lacks_is_told_to_the_user_and_the_model(drive, question, absent):
    assert f"No passage that the model saw mentions {absent}" in drive.context(question).warnings
    assert f"do not mention {absent}." in drive.shown(question)


def test_a_second_hop_follows_a_clause_and_a_role(drive):
    assert "under ten kilos" in drive.shown("Are pets allowed?")
    assert "Ada Voss" in drive.shown("Who signs for parcels, by name?")


def test_rival_versions_come_with_their_dates(drive):
    os.utime(drive.folder / "parking-old.md", (0, 1_560_000_000))
    drive.index.ingest([drive.folder])
    shown = drive.shown("What does a parking permit cost?")
    assert all(fact in shown for fact in ("60 euros", "May 2024", "45 euros", "May 2019", "dated 2019-06-08"))


def test_copies_are_cited_once(drive):
    [source] = drive.context("Where is the gate key?").sources
    assert len(source.also_in) == 1


@pytest.mark.parametrize("settings", [{}, {"keep": 1}])
def test_nothing_is_found_for_an_unrelated_question(drive, settings):
    context = drive.context("Who composed Carmen?", **settings)
    assert (context.reply, context.sources) == (NOTHING_FOUND, ())


@pytest.mark.parametrize("settings", [{}, {"keep": 1}])
def test_nothing_is_refused_where_a_few_files_were_chosen(drive, settings):
    context = drive.context("Extract the parties, governing law and term", where="lease.txt", **settings)
    assert "4.1 Rent" in (shown := "".join(map(kept_text, context.sources))) and "9.4 Notices" in shown


def test_an_unrelated_question_in_a_conversation_is_warned_of(drive):
    assert drive.context("When does the pool open?", "At six.", "What is the boiling point of mercury?").warnings


def test_weak_evidence_is_given_with_a_warning(drive):
    context = drive.context("Is there a sauna or a lifeguard by the pool on bank holidays?")
    assert context.sources and "weak" in context.warnings[0]
    assert drive.context("When does the pool open?").warnings == ()


def test_a_misspelt_name_is_found_and_the_guess_is_reported(drive):
    context = drive.context("Which room has Ada Vosss?")
    assert "Night Porter | 12" in kept_text(context.sources[0]) and 'read as "Voss"' in context.warnings[0]


def test_a_filter_that_matches_nothing_says_so(drive):
    assert "No document matches" in drive.context("When does the pool open?", where="nowhere").warnings[0]


@pytest.mark.parametrize("question", FOREIGN)
def test_a_question_in_another_language_finds_the_answer(drive, question):
    assert "opens at six" in drive.shown(question) and drive.context(question).warnings == ()


def test_an_embedder_of_one_language_names_the_cure_for_others(make_drive):
    texts = ["Das Schwimmbad öffnet morgens früh und schließt abends spät.", "Бассейн открывается в шесть часов утра."]
    files = {f"{number}.txt": text for number, text in enumerate([*texts, "The pool opens at six in the morning."])}
    drive = make_drive(files, ENGLISH_EMBEDDER)
    [warning] = drive.report.warnings
    assert warning.startswith("2 of the documents") and "--embedder" in warning
    assert all("--embedder" in drive.context(question).warnings[-1] for question in FOREIGN)


def test_another_embedder_and_a_scorer_on_another_scale_need_no_fitting(make_drive):
    drive = make_drive(
        {"pool.md": "The pool opens at six.", "gate.md": "The gate is red."}, ENGLISH_EMBEDDER, lambda x: x / 40 + 3
    )
    context = drive.context("When does the pool open?")
    assert ([source.name for source in context.sources], context.warnings) == (["pool.md"], ())
    assert drive.context("Who composed Carmen?").reply == NOTHING_FOUND


def test_in_documents_of_another_language_a_noun_is_not_taken_for_an_absent_name(make_drive):
    drive = make_drive({"bad.txt": "Das Schwimmbad öffnet um sechs Uhr. Es wird von Anna Berg geleitet."})
    assert "mentions" not in " ".join(drive.context("Zu welcher Uhrzeit öffnet das Schwimmbad?").warnings)
    assert "mentions Tom Okafor" in " ".join(drive.context("Wird es von Tom Okafor geleitet?").warnings)
