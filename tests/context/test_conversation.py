import pytest

from ragserve.records import Message

LOANS = {"Bicycle loan": (2, "Mia Roth", 3), "Season ticket": (12, "Karl Eng", 5), "Laptop scheme": (24, "Una Bell", 9)}
CARS = [f"{make} {kind}" for make in ("Astra", "Corsa", "Focus", "Golf", "Polo") for kind in range(10, 20)]


@pytest.fixture(scope="module")
def drive(make_drive):
    loans = (
        f"## {name}\n\nThe {name.lower()} is open to all. It runs for {months} months. Forms are signed by {signer}. "
        f"You must apply {weeks} weeks ahead."
        for name, (months, signer, weeks) in LOANS.items()
    )
    people = (f"{signer.replace(' ', ';')};{signer[:3].lower()}@example.org" for _, signer, _ in LOANS.values())
    return make_drive(
        {
            "benefits.md": "\n\n".join([*loans, "## Library\n\nThe library closes at nine."]),
            "ferry.md": "The morning ferry leaves at 8:15.\n\n## Later\n\nThe afternoon ferry leaves at 15:40.",
            "visa.md": "# Work visa\n\nA work visa takes six weeks. Bring a passport and two photographs to apply.",
            "phone.md": "# Email\n\nTo write an email, tap Compose. To send the email to a customer, tap Send.",
            "people.csv": "\n".join(["First;Last;Email", *people]),
            "cars.md": "\n\n".join(
                f"# {c}\n\n## Tyres\n\nTyres cost 900.\n\n## Service\n\nIt takes a day." for c in CARS
            ),
        }
    )


def titles(context):
    return [source.title.partition(" > ")[2] for source in context.sources]


@pytest.mark.parametrize("name", LOANS)
@pytest.mark.parametrize(
    "question", ["Who signs the forms?", "Is it open to all?", "Who do I ask?", "Go on", "tried that, what else"]
)
def test_a_follow_up_keeps_its_subject_with_or_without_a_pronoun(drive, name, question):
    assert titles(drive.context(f"How long does the {name.lower()} run?", "Some months.", question))[0] == name


def test_a_subject_outlasts_other_follow_ups_and_pleasantries(drive):
    turns = [
        "How long does the season ticket run?",
        "A year.",
        "Is it open to all?",
        "Yes.",
        "Thanks!",
        "You are welcome.",
    ]
    assert titles(drive.context(*turns, "How far ahead must I apply?"))[0] == "Season ticket"


def test_a_subject_first_named_in_an_answer_is_followed(drive):
    assert "kar@example.org" in drive.shown(
        "Who signs forms for the season ticket?", "Karl Eng does.", "What is his email?"
    )
    assert "Laptop scheme" in titles(
        drive.context("Which benefit runs longest?", "The laptop scheme.", "Who signs for it?")
    )


@pytest.mark.parametrize(
    ("turns", "fact"),
    [
        (("What is the email of Mia Roth?", "I see it.", "And Karl Eng?"), "kar@example.org"),
        (("When does the ferry leave in the morning?", "At 8:15.", "And in the afternoon?"), "15:40"),
        (("How long does a work visa take?", "Six weeks.", "What documents do I need?"), "two photographs"),
        (("When does the library close?", "At nine.", "Is that in the evening?"), "closes at nine"),
        (("Who signs for the laptop scheme?", "Una Bell.", "What is her extension or email?"), "una@example.org"),
        (("Hi, when does the library close? Thanks!",), "closes at nine"),
    ],
)
def test_a_question_is_one_whatever_else_it_sounds_like(drive, turns, fact):
    assert fact in drive.shown(*turns)


@pytest.mark.parametrize("car", CARS[::17])
def test_a_fragment_keeps_its_subject_among_more_like_passages_than_a_search_puts_forward(drive, car):
    assert f"{car} > Service" in titles(drive.context(f"Tyre price for the {car}?", "900.", "What about a service?"))


@pytest.mark.parametrize(
    ("question", "expected"),
    [("When does the library close?", "Library"), ("Who signs for the laptop scheme?", "Laptop scheme")],
)
def test_a_change_of_topic_drops_the_subject(drive, question, expected):
    context = drive.context("How long does the bicycle loan run?", "Two months.", question)
    assert (titles(context)[0], context.explanation.subject) == (expected, None)


@pytest.mark.parametrize(
    "message",
    [
        *("make it shorter", "Shorter", "in German", "translate that to french", "auf Deutsch bitte", "Are you sure?"),
        *("Give me that as a table", "write that as an email to the customer", "bullet points please", "Summarise it"),
    ],
)
def test_a_request_to_rework_an_answer_repeats_its_prompt_and_adds_only_itself(drive, message):
    turns = ["How long does the season ticket run?", "It runs for 12 months."]
    first, second = drive.prompt(turns[0]), drive.prompt(*turns, message)
    assert second == [*first, Message("assistant", turns[1]), Message("user", message)]
    assert drive.prompt(*turns, message, "A year.", "Shorter")[:3] == second
    assert drive.context(*turns, message).warnings == ()


def test_an_answer_from_a_file_that_has_since_changed_does_not_reach_the_model(make_drive):
    fees, question = make_drive({"fees.md": "The mooring fee is 480 pounds."}), "What is the mooring fee?"
    turns = [question, "It is 480 pounds.", "Hello", "Hello.", question]
    assert len(fees.prompt(*turns)) == 5
    fees.write({"fees.md": "The mooring fee is 525 pounds a year."})
    prompt = "".join(message.content for message in fees.prompt(*turns))
    assert "525" in prompt and "480" not in prompt and "Hello" in prompt


@pytest.mark.parametrize("earlier", [(), ("When does the library close?", "At nine.")])
@pytest.mark.parametrize("pleasantry", ["Hi!", "Good morning", "thanks a lot", "OK, thank you very much.", "Danke"])
def test_a_pleasantry_gets_a_short_reply_and_no_sources(drive, earlier, pleasantry):
    context = drive.context(*earlier, pleasantry)
    assert context.sources == () and len(context.reply) < 40 and context.explanation.kind == "greeting"
