#!/usr/bin/env python3
"""Records docs/images/live.gif from a real run of `stretto generate` on a pseudo-terminal.

The small checkpoint takes a step faster than the view is drawn, so the process is paused between short slices of time.
Needs pillow, pyte and the fonts DejaVu Sans Mono and Symbola.
"""

import argparse
import os
import select
import signal
import subprocess
import termios
import time
from collections.abc import Iterator
from pathlib import Path

import pyte
from PIL import Image, ImageDraw, ImageFont

ROOT = Path(__file__).resolve().parent.parent
COLUMNS, ROWS = 90, 9
CELL_WIDTH, CELL_HEIGHT, MARGIN = 9, 20, 14
BACKGROUND = "#16181d"
COLOURS = {"default": "#e6e6e6", "cyan": "#4fd6e0", "brightblack": "#7b828f"}
FIRST_EMOJI = "\U0001f300"
RUN_SECONDS, PAUSE_SECONDS = 0.001, 0.06
FRAME_MS, LAST_FRAME_MS = 400, 3000


def run_slowly(command: list[str]) -> Iterator[bytes]:
    """Yields what the command wrote to its terminal in each slice of time."""
    master, device = os.openpty()
    termios.tcsetwinsize(master, (ROWS, COLUMNS))
    environment = {**os.environ, "TERM": "xterm", "NO_COLOR": ""}
    with subprocess.Popen(command, stdin=device, stdout=device, stderr=device, env=environment) as process:
        while process.poll() is None:
            process.send_signal(signal.SIGCONT)
            time.sleep(RUN_SECONDS)
            process.send_signal(signal.SIGSTOP)
            time.sleep(PAUSE_SECONDS)
            if select.select([master], [], [], 0)[0]:
                yield os.read(master, 1 << 16)
    if process.returncode != 0:
        raise SystemExit(f"{command[0]} ended with status {process.returncode}")


def draw(screen: pyte.Screen) -> Image.Image:
    letters, emoji = (ImageFont.truetype(name, 15) for name in ("DejaVuSansMono.ttf", "Symbola_hint.ttf"))
    image = Image.new("RGB", (COLUMNS * CELL_WIDTH + 2 * MARGIN, ROWS * CELL_HEIGHT + 2 * MARGIN), BACKGROUND)
    pen = ImageDraw.Draw(image)
    for y, row in screen.buffer.items():
        for x, cell in row.items():
            font = emoji if cell.data >= FIRST_EMOJI else letters
            pen.text((MARGIN + x * CELL_WIDTH, MARGIN + y * CELL_HEIGHT), cell.data, COLOURS[cell.fg], font)
    return image.quantize(32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stretto", default=str(ROOT / "build" / "stretto"))
    parser.add_argument("--model", default=str(ROOT / "tests" / "data" / "models" / "diffusion-gemma"))
    parser.add_argument("--prompt", default="Tell a long story about Ada the frog in Cairo.")
    parser.add_argument("--output", type=Path, default=ROOT / "docs" / "images" / "live.gif")
    args, flags = parser.parse_known_args()

    screen = pyte.Screen(COLUMNS, ROWS)
    stream = pyte.ByteStream(screen)
    stream.feed(f'$ stretto generate -m {Path(args.model).name} -p "{args.prompt}"\r\n'.encode())
    frames = []
    command = [args.stretto, "generate", "-m", args.model, "-p", args.prompt, "--seed", "1", "--threads", "1", *flags]
    for output in run_slowly(command):
        stream.feed(output)
        frames.append(draw(screen))
    durations = [FRAME_MS] * (len(frames) - 1) + [LAST_FRAME_MS]
    frames[0].save(args.output, save_all=True, append_images=frames[1:], duration=durations, loop=0)
    print(f"{args.output}: {len(frames)} frames, {args.output.stat().st_size // 1000} kB")


if __name__ == "__main__":
    main()
