"""A program on a pseudo-terminal, seen through a terminal emulator."""

import fcntl
import os
import select
import subprocess
import termios
import time

import pyte

PATIENCE_SECONDS = 60


class Screen(pyte.Screen):
    """Keeps the rows that scroll off the top."""

    def __init__(self, columns, rows):
        super().__init__(columns, rows)
        self.scrollback = []

    def row(self, y):
        return "".join(self.buffer[y][x].data for x in range(self.columns)).rstrip()

    def index(self):
        if self.cursor.y == self.lines - 1:
            self.scrollback.append(self.row(0))
        super().index()


class Terminal:
    """Streams that `streams` does not name are the terminal, which is also the program's controlling one."""

    def __init__(self, command, columns=40, rows=10, env=None, **streams):
        self.master, self.device = os.openpty()
        self.screen = Screen(columns, rows)
        self.stream = pyte.ByteStream(self.screen)
        self.received = b""
        self.resize(columns, rows)
        self.process = subprocess.Popen(
            command,
            env={**os.environ, "TERM": "xterm", "NO_COLOR": "", **(env or {})},
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(self.device, termios.TIOCSCTTY, 0),
            **{"stdin": self.device, "stdout": self.device, "stderr": self.device, **streams},
        )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        with self.process:
            self.process.kill()
        os.close(self.master)
        os.close(self.device)

    def resize(self, columns, rows):
        termios.tcsetwinsize(self.master, (rows, columns))
        self.screen.resize(rows, columns)

    def type(self, keys):
        os.write(self.master, keys.encode())

    def read(self, timeout=0.01):
        """Takes in one piece of output, and tells whether there was any."""
        if not select.select([self.master], [], [], timeout)[0]:
            return False
        piece = os.read(self.master, 1 << 16)
        self.received += piece
        self.stream.feed(piece)
        return True

    def wait_for(self, condition):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            assert time.monotonic() < deadline, self.lines
            self.read()

    def wait(self):
        self.wait_for(lambda: self.process.poll() is not None)
        while self.read():
            pass
        return self.process.returncode

    @property
    def lines(self):
        """The scrollback and the screen, without the empty rows at the end."""
        rows = self.screen.scrollback + [self.screen.row(y) for y in range(self.screen.lines)]
        return "\n".join(rows).rstrip("\n").split("\n")

    @property
    def text(self):
        return " ".join(" ".join(self.lines).split())

    @property
    def echoes(self):
        return bool(termios.tcgetattr(self.device)[3] & termios.ECHO)

    def text_in(self, colour):
        cells = (self.screen.buffer[y][x] for y in range(self.screen.lines) for x in range(self.screen.columns))
        return "".join(cell.data for cell in cells if cell.fg == colour)
