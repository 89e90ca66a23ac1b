"""The live view on scripted text. test_terminal.py has it on real models."""

import json
import random
import re
import unicodedata
from itertools import pairwise
from subprocess import PIPE

import pytest
from emulator import Terminal

STEPS = "step 3 of at most 48"


class Player(Terminal):
    def __init__(self, build_dir, max_width=0, **settings):
        super().__init__(
            [build_dir / "tests" / "live_view_player", str(max_width)], stdin=PIPE, stderr=PIPE, **settings
        )

    def send(self, event):
        self.process.stdin.write(json.dumps(event).encode() + b"\n")
        self.process.stdin.flush()
        self.process.stderr.readline()
        while self.read():
            pass
        return self.lines

    def show(self, text="", *draft):
        return self.send({"text": text, "draft": draft})

    def finish(self):
        self.process.stdin.close()
        assert self.wait() == 0
        return self.lines


def settled(text):
    return [text, 1, True]


def guess(text, tokens=1):
    return [text, tokens, False]


def test_text_forms_in_place_and_only_the_final_text_stays(build_dir):
    with Player(build_dir) as view:
        assert view.show("One", guess(" cat\nhat"), settled(" day"), guess("", 2)) == ["One cat hat day ░░ ░░", STEPS]
        assert view.text_in("cyan") == " day"
        assert view.text_in("brightblack") == " cat hat ░░ ░░" + STEPS
        assert view.show("", settled(" fine")) == ["One fine", STEPS]
        assert view.show(" fine day.", guess(" Then")) == ["One fine day. Then", STEPS]
        assert view.finish() == ["One fine day."]
        assert view.text_in("cyan") == view.text_in("brightblack") == ""
        assert (view.screen.cursor.y, view.screen.cursor.x) == (1, 0)


def test_without_colour_guesses_are_hidden(build_dir):
    with Player(build_dir, env={"NO_COLOR": "1"}) as view:
        assert view.show("One", guess(" cat hat", 2), settled(" day")) == ["One ░░ ░░ day", STEPS]
        assert not re.search(rb"\x1b\[[0-9;]*m", view.received)


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("one two three four", ["one two", "three four"]),
        ("0123456789 next", ["0123456789", "next"]),
        ("a 0123456789abc", ["a", "0123456789", "abc"]),
        ("a東京東京東京東京", ["a東京東京", "東京東京"]),
        ("e\u0301" * 12, ["é" * 10, "é" * 2]),
        ("🙂" * 6, ["🙂" * 5, "🙂"]),
        ("a\n\n\tb", ["a", "", "    b"]),
    ],
)
def test_rows_break_by_columns(build_dir, text, rows):
    with Player(build_dir, columns=11) as view:
        assert view.show("", settled(text))[:-1] == rows
        view.show(text)
        assert view.finish() == rows


def test_width_can_be_bounded(build_dir):
    with Player(build_dir, max_width=9) as view:
        assert view.show("one two three", settled(" four"))[:3] == ["one two", "three", "four"]


def test_text_taller_than_the_window_scrolls_once(build_dir):
    lines = [f"line {number}" for number in range(40)]
    with Player(build_dir, columns=30, rows=6) as view:
        for done in range(0, 40, 10):
            view.show("", settled("\n".join(lines[done:])))
            assert view.lines == [*lines[: done + 4], STEPS]
            view.show("\n".join(lines[done : done + 10]) + "\n")
        assert view.finish() == lines


def test_a_resize_lays_the_draft_out_again(build_dir):
    with Player(build_dir, columns=30) as view:
        draft = settled(" two three four five six seven eight")
        assert view.show("top\none", draft) == ["top", "one two three four five six", "seven eight", STEPS]
        view.resize(21, 10)
        assert view.send(None) == ["top", "one two three four", "five six seven eight", STEPS]
        view.resize(60, 10)
        assert view.send(None) == ["top", "one two three four five six seven eight", STEPS]


@pytest.mark.parametrize(("columns", "rows"), [(1, 1), (2, 2), (3, 3)])
def test_a_tiny_window_loses_no_text(build_dir, columns, rows):
    with Player(build_dir, columns=columns, rows=rows) as view:
        view.show("abc", settled("xyz"))
        view.show("def")
        assert "".join(view.finish()) == "abcdef"


def test_control_characters_are_shown_and_not_obeyed(build_dir):
    hostile = "a\x1b]0;title\x07\x1b[2J\r\x08\x9b1m\x7f\x00b"
    shown = "a␛]0;title␇␛[2J␍␈\ufffd1m\ufffd␀b"
    with Player(build_dir, columns=100) as view:
        assert view.show(hostile, settled(hostile), guess(hostile)) == [shown * 3, STEPS]
        assert view.screen.title == ""


def test_keys_do_not_disturb_the_view(build_dir):
    with Player(build_dir) as view:
        view.show("One", guess(" cat"))
        view.type("typed\n\n")
        assert view.show(" day") == ["One day"]
        view.finish()
        assert view.echoes


def test_any_cut_into_events_gives_the_same_rows(build_dir):
    rng = random.Random(1)
    text = "".join(rng.choices(["word", " ", " ", "\n", "東京", "e\u0301", "x" * 25], k=200))
    cuts = [0, *sorted(rng.sample(range(len(text)), 15)), len(text)]
    with Player(build_dir, columns=21) as whole, Player(build_dir, columns=21) as pieces:
        whole.show(text)
        for start, end in pairwise(cuts):
            pieces.show(text[start:end], guess(text[end:]))
        assert pieces.finish() == whole.finish()
        assert "".join(whole.text.split()) == unicodedata.normalize("NFC", "".join(text.split()))
