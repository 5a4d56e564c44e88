import logging
import sys

from neurocl.system import progress


def test_a_log_file_gets_lines_only_from_long_work(caplog, monkeypatch):
    caplog.set_level(logging.INFO, "neurocl")
    assert list(progress.track("ab", "scan", 2)) == ["a", "b"] and not caplog.messages
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    list(progress.track("ab", "scan", 2))
    assert [message[:8] for message in caplog.messages] == ["scan 1/2", "scan 2/2"]


def test_a_terminal_gets_a_bar(caplog, capsys, monkeypatch):
    caplog.set_level(logging.INFO, "neurocl")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    display = progress.Display("step", 9)
    display.update(4, "loss 0.5", always=True)
    display.close()
    assert "4/9" in capsys.readouterr().out and not caplog.messages
