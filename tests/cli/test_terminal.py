import pytest

from ragserve.cli.terminal import Bars
from ragserve.records import Task


@pytest.mark.parametrize("is_terminal", ["0", "1"])
def test_progress_shows_as_text_with_the_time_left_and_nothing_does_once_it_is_closed(capsys, monkeypatch, is_terminal):
    monkeypatch.setenv("TTY_COMPATIBLE", is_terminal)
    monkeypatch.setenv("TERM", "xterm")
    bars = Bars()
    bars(Task("Reading", "[b]a\x07.txt", 30), 1, 4)
    bars("Reading", 4, 4)
    bars.close()
    bars("Writing", 0, 4)
    shown = capsys.readouterr().err
    assert all(part in shown for part in ("Reading", "25%", "30 s left", "[b]a.txt")) and "Writing" not in shown
