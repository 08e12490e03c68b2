import re

import pytest

from ragserve.config import Settings
from ragserve.documents.blocks import ReadOptions
from ragserve.documents.cleaning import clean_text
from ragserve.documents.reading import read_blocks, reader_version
from ragserve.errors import UsageError

SPANISH = "El año pasado la reunión fue en Málaga."


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "  \n"])
def test_encodings_and_line_ends_give_the_same_passages(write, texts, encoding, line_end):
    text = f"{SPANISH}\nIt cost 5 €.\n\nFin"
    assert texts(write("a.txt", text.replace("\n", line_end).encode(encoding))) == [text]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", SPANISH),
        ("cp1252", "café"),
        ("cp1252", "It’s “fine” – really…"),
        ("cp1252", "José Müller, Søren Ibáñez, François Åberg, João"),
        ("cp1252", "Größe und Übermaß: 5 °C"),
        ("mac_roman", "La réunion a été déplacée à Nîmes, près de la forêt."),
        ("cp850", "Die Größe der Räume wurde für alle geändert."),
        ("cp1250", "Spotkanie odbyło się w Łodzi, gdzie część gości została dłużej."),
        ("cp1250", "Schůzka se konala v Brně a účastníci přijeli včas, řekl ředitel."),
        ("cp1250", "Račun će biti plaćen u četvrtak."),
        ("cp1250", "A szerződés hétfőtől érvényes, a díj egyszerű átutalással fizethető."),
        ("cp1257", "Sąskaitą reikia apmokėti iki birželio pabaigos, vėliau skaičiuojami delspinigiai."),
        ("iso8859-2", "Świadczenie przysługuje za każdy miesiąc, jeśli wniosek złożono w ciągu tygodnia."),
        ("mac_cyrillic", "В прошлом году встреча прошла в Москве, и все участники остались довольны её итогами."),
        ("cp1254", "Toplantı geçen yıl İzmir'de yapıldı ve çok değerli görüşler alındı."),
        ("cp1251", "В прошлом году встреча прошла в Москве, и все участники остались довольны её итогами."),
        ("cp1253", "Πέρυσι η συνάντηση έγινε στην Αθήνα και όλοι οι συμμετέχοντες έμειναν ευχαριστημένοι."),
        ("cp932", "昨年の会議は東京で開かれました。参加者はみんな結果に満足していました。"),
        ("euc_jp", "昨年の会議は東京で開かれました。参加者はみんな結果に満足していました。"),
        ("gb18030", "去年的会议在北京举行，所有的参加者都对结果感到满意。我们明年还要开会。"),
        ("cp950", "去年的會議在臺北舉行，所有的參加者都對結果感到滿意。我們明年還要開會。"),
        ("cp949", "작년 회의는 서울에서 열렸고 모든 참가자가 결과에 만족했습니다."),
    ],
)
def test_legacy_encodings_are_recognised_and_reported_by_name(write, texts, encoding, text):
    warnings = []
    assert texts(write("a.txt", text.encode(encoding)), warnings) == [text]
    [name] = re.findall(r"guessed to be (\S+);", "".join(warnings))
    assert text.encode(encoding).decode(name) == text


@pytest.mark.parametrize("saved_as", ["cp1252", "utf-8", "utf-16"])
def test_a_stated_encoding_settles_all_but_unicode_files(write, saved_as):
    path = write("a.txt", "1½ cups, £5".encode(saved_as))
    assert [block.text for block in read_blocks(path, pytest.fail, ReadOptions(encoding="cp1252"))] == ["1½ cups, £5"]


def test_an_unknown_encoding_is_refused():
    with pytest.raises(UsageError, match="such as cp1252"):
        Settings.load(None, encoding="western")


def test_a_new_encoding_changes_the_reader_version_only_where_it_matters():
    stated = ReadOptions(encoding="cp1250")
    changed = [reader_version(name, stated) != reader_version(name, ReadOptions()) for name in ("a.csv", "a.docx")]
    assert changed == [True, False]


@pytest.mark.parametrize("text", ["MZ,Mozambique", "BM is a firm", "\x1b[31mred\x1b[0m"])
def test_utf8_is_never_taken_for_binary_data(write, texts, text):
    assert texts(write("a.log", text + "\0" * 100)) == [clean_text(text)]


def test_the_first_accent_may_come_late(write, texts):
    assert texts(write("a.txt", b"plain words\n" * 12_000 + SPANISH.encode("cp1252")), [])[-1].endswith(SPANISH)


def test_a_stray_byte_in_utf8_is_reported(write, texts):
    warnings = []
    assert texts(write("a.txt", SPANISH.encode() + b" caf\xe9!"), warnings) == [f"{SPANISH} caf\ufffd!"]
    assert ["not valid utf-8" in warning for warning in warnings] == [True]


@pytest.mark.parametrize(
    ("label", "encoding", "text"),
    [("koi8-r", "koi8-r", "да"), ("iso-8859-1", "cp1252", "5 €"), ("cp1252", "utf-8", "año")],
)
def test_a_declared_encoding_counts_unless_it_is_stale(write, texts, label, encoding, text):
    assert texts(write("a.html", f'<meta charset="{label}"><p>{text}'.encode(encoding)), []) == [text]
