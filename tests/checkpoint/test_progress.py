import sys

from redline.checkpoint import progress


def test_a_log_gets_a_plain_line_every_few_seconds(monkeypatch, capsys):
    clock = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: clock[0])
    with progress.show_progress("Loading", 4) as advance:
        for _ in range(4):
            clock[0] += 3
            advance(1)
    assert capsys.readouterr() == ("", "Loading: 50%\nLoading: 100%\n")


def test_a_terminal_gets_a_bar(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    with progress.show_progress("Loading", 4) as advance:
        advance(2)
    out, err = capsys.readouterr()
    assert out == ""
    assert "━" in err and "50%" in err
