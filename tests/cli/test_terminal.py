"""The commands on a terminal."""

import signal
from subprocess import PIPE

import pytest
from emulator import Terminal

STORY = "Tell a long story about Dara the crab in 東京."
ENDLESS = ("--ignore-eos", "--max-tokens", 100_000)
DIFFUSION = {"nemotron": ("--generation-mode", "diffusion"), "diffusion-gemma": ()}


def unspaced(text):
    return "".join(text.split())


def prompts(terminal, count):
    """Waits until the chat shows its prompt, empty, for the `count`th time."""
    terminal.wait_for(lambda: terminal.lines[-1] == ">" and sum(line[:1] == ">" for line in terminal.lines) == count)
    terminal.wait_for(lambda: not terminal.echoes)  # The editor takes over the keys just after it has prompted.


@pytest.mark.parametrize("width", ["--diffusion-unmasking-width=30", '--gen-kwargs={"diffusion_unmasking_width": 30}'])
@pytest.mark.parametrize("model", DIFFUSION)
def test_the_live_view_leaves_the_final_text(command, generate, model, width):
    flags = ("-p", STORY, "--seed", 1, width, *DIFFUSION[model])
    with Terminal(command("generate", *flags, model=model), rows=6, stderr=PIPE) as terminal:
        assert terminal.wait() == 0
        assert unspaced(terminal.text) == unspaced(generate(*flags, model=model)["text"])
        assert max(map(len, terminal.lines)) <= 30
        assert terminal.echoes


@pytest.mark.parametrize("model", DIFFUSION)
def test_ctrl_c_erases_the_draft_and_restores_the_terminal(command, roomy, model):
    with Terminal(command("generate", "-p", STORY, *ENDLESS, *DIFFUSION[model], model=roomy(model)), 160) as terminal:
        terminal.wait_for(lambda: terminal.lines[-1].startswith("step "))
        terminal.type("\x03")
        assert terminal.wait() == -signal.SIGINT
        assert "cancelled" in terminal.lines[-1]
        assert "step " not in terminal.text
        assert terminal.text_in("cyan") == ""
        assert terminal.echoes


@pytest.mark.parametrize(("flags", "term"), [(["--no-live"], "xterm"), ([], "dumb")])
def test_the_live_view_can_be_off(command, flags, term):
    line = command("generate", "-p", STORY, *DIFFUSION["nemotron"], *flags, model="nemotron")
    with Terminal(line, env={"TERM": term}, stderr=PIPE) as terminal:
        assert terminal.wait() == 0
        assert b"Dara" in terminal.received
        assert b"\x1b" not in terminal.received


@pytest.mark.parametrize("name", ["qwen3", "nemotron"])
def test_reasoning_is_dimmed_and_a_model_cannot_write_an_escape(command, run, scripted, name):
    model, flags = scripted(name, "<think>", "Hm\x1b[2J", "</think>", "Yes\r\x1b]0;title\x07")
    line = command("generate", "-p", "Hi", *flags, model=model)
    with Terminal(line, 160) as terminal:
        assert terminal.wait() == 0
        assert terminal.lines[:2] == ["Hm␛[2J", "Yes␍␛]0;title␇"]
        assert terminal.text_in("brightblack") == terminal.lines[0] + terminal.lines[2]
    assert run(line).stdout == "Yes\r\x1b]0;title\x07\n"


def test_batch_shows_progress_and_erases_it(command, roomy):
    with Terminal(command("batch", "-", model=roomy("qwen3")), 80, stdin=PIPE, stdout=PIPE) as terminal:
        terminal.process.stdin.write(b'{}\n{"prompt": "One", "max_tokens": 100000, "ignore_eos": true}\n')
        terminal.process.stdin.close()
        terminal.wait_for(lambda: terminal.text.startswith("1 of 2 done, 1 failed"))
        terminal.process.terminate()
        terminal.wait_for(lambda: terminal.text.startswith("stretto: 1 of 2 requests failed"))


def test_chat_edits_lines_and_recalls_them(command, generate):
    with Terminal(command("chat", "--max-tokens", 12), 120, 30, env={"LC_ALL": "C"}) as terminal:
        prompts(terminal, 1)
        terminal.type(STORY[1:] + "x\x7f\x01" + STORY[0] + "\r")
        prompts(terminal, 2)
        assert terminal.lines[1:3] == ["> " + STORY, generate("-p", STORY, "--max-tokens", 12)["text"].rstrip()]
        terminal.type("\x1b[A")
        terminal.wait_for(lambda: terminal.lines[-1] == "> " + STORY)
        terminal.type("\x03")
        prompts(terminal, 3)
        terminal.type("\x04")
        assert terminal.wait() == 0
        assert terminal.text.count("per second") == 1


def test_chat_takes_several_lines_as_one_message(command):
    with Terminal(command("chat", "--max-tokens", 1), 120, 30) as terminal:
        prompts(terminal, 1)
        terminal.type("continued\\\r")
        terminal.wait_for(lambda: terminal.lines[-1] == "." and not terminal.echoes)
        terminal.type("and\rpasted\r")
        prompts(terminal, 2)
        assert terminal.text.count("per second") == 1


def test_chat_outlives_ctrl_c_and_errors(command, roomy):
    with Terminal(command("chat", *ENDLESS, model=roomy("qwen3")), 160) as terminal:
        prompts(terminal, 1)
        terminal.type(STORY + "\r")
        terminal.wait_for(lambda: "left" in terminal.text)
        terminal.type("\x03")
        prompts(terminal, 2)
        assert "cancelled" in terminal.lines[-2]
        terminal.type("/image missing.png\r")
        prompts(terminal, 3)
        assert "cannot read missing.png" in terminal.lines[-2]
        terminal.type("/exit\r")
        assert terminal.wait() == 0
