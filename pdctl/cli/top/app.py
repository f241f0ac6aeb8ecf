"""The live view: its keys, and the screen that follows a log."""

import threading
from collections import deque
from typing import ClassVar

from rich.segment import Segment
from textual import work
from textual.app import App, ComposeResult
from textual.binding import BindingType
from textual.geometry import Region
from textual.message import Message
from textual.screen import Screen
from textual.strip import Strip
from textual.widget import Widget
from textual.widgets import Log

from pdctl.cli.top.cells import Line, fit, text
from pdctl.cli.top.frame import Zoom, draw
from pdctl.cli.top.watcher import Snapshot, Watcher
from pdctl.masking import mask_text
from pdctl.runtime.store import logs
from pdctl.text import printable

_FIRST_FRAME_SECONDS = 0.5
_LOG_LINES = 2000
_LOG_SECONDS = 0.5
_KEYS = {"↑↓": "select", "l": "log", "e": "engines", "k": "keys", "r": "requests", "q": "quit"}
_LOG_KEYS = {"↑↓←→": "scroll", "tab": "next log", "esc": "back"}


class Lines(Widget):
    """Only the lines that have changed are sent to the terminal."""

    _lines: tuple[Line, ...] = ()

    def show(self, lines: list[Line]) -> None:
        earlier, self._lines = self._lines, tuple(lines)
        for row in range(max(len(earlier), len(lines))):
            if earlier[row : row + 1] != self._lines[row : row + 1]:
                self.refresh(Region(0, row, self.size.width, 1))

    def render_line(self, y: int) -> Strip:
        line = self._lines[y] if y < len(self._lines) else []
        return Strip(Segment.simplify(fit(line, self.size.width)))


class LogScreen(Screen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        ("escape,q,l,enter", "dismiss"),
        ("tab", "turn(1)"),
        ("shift+tab", "turn(-1)"),
    ]

    def __init__(self, deployment: str, sources: list[str], source: str) -> None:
        super().__init__()
        self._deployment, self._sources, self.source = deployment, sources, source
        self._reader = logs.Reader(deployment, source)
        self._is_reading = False

    def compose(self) -> ComposeResult:
        yield Log(max_lines=_LOG_LINES)
        yield Lines()

    def on_mount(self) -> None:
        self.query_one(Lines).show([[text(f" {self.source} ", "bold reverse"), *_hints(_LOG_KEYS)]])
        self._follow()
        self.set_interval(_LOG_SECONDS, self._follow)

    def action_turn(self, step: int) -> None:
        source = self._sources[(self._sources.index(self.source) + step) % len(self._sources)]
        self.app.switch_screen(LogScreen(self._deployment, self._sources, source))

    def _follow(self) -> None:
        if not self._is_reading:
            self._is_reading = True
            self._read(self.query_one(Log))

    @work(thread=True)
    def _read(self, log: Log) -> None:
        """In a thread, since the first reading goes through tens of megabytes."""
        lines = deque(self._reader.read(), _LOG_LINES)
        if texts := [printable(f"{line.time[11:19]} {mask_text(line.text)}") for line in lines]:
            log.call_later(log.write_lines, texts)
        self._is_reading = False


class Seen(Message):
    def __init__(self, snapshot: Snapshot | Exception) -> None:
        super().__init__()
        self.snapshot = snapshot


class TopApp(App[None]):
    ENABLE_COMMAND_PALETTE = False
    CSS = """
    Lines { height: 1fr; }
    LogScreen Lines { height: 1; }
    Log { scrollbar-size: 0 0; background: ansi_default; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        ("q,ctrl+c", "quit"),
        ("down", "select(1)"),
        ("up", "select(-1)"),
        ("l,enter", "log"),
        ("e", "zoom('engines')"),
        ("k", "zoom('keys')"),
        ("r", "zoom('requests')"),
        ("escape", "step_back"),
    ]

    def __init__(self, watcher: Watcher, interval: float) -> None:
        super().__init__(ansi_color=True)
        self.theme = "ansi-dark"  # the terminal's own colours, be they dark or light
        self.snapshot: Snapshot | None = None
        self.selected: str | None = None
        self._watcher, self._interval = watcher, interval
        self._zoom: Zoom | None = None
        self._frame, self._has_ended = Lines(), threading.Event()

    def compose(self) -> ComposeResult:
        yield self._frame

    def on_mount(self) -> None:
        # Not a worker of Textual's, for which quitting would wait while a supervisor is frozen.
        threading.Thread(target=self._look, daemon=True).start()

    def on_unmount(self) -> None:
        self._has_ended.set()

    def on_resize(self) -> None:
        self.call_after_refresh(self._draw)

    def on_seen(self, message: Seen) -> None:
        if isinstance(message.snapshot, Exception):
            raise message.snapshot  # else the last frame would stay, as if it were true
        self.snapshot = message.snapshot
        if self.selected not in self._engines():
            self.selected = None
        self._draw()

    def action_select(self, step: int) -> None:
        if names := self._engines():
            index = names.index(self.selected) + step if self.selected else min(step, 0)
            self.selected = names[index % len(names)]
            self._draw()

    def action_zoom(self, zoom: Zoom) -> None:
        self._zoom = None if zoom == self._zoom else zoom
        self._draw()

    def action_step_back(self) -> None:
        self.selected, self._zoom = self.selected if self._zoom else None, None
        self._draw()

    def action_log(self) -> None:
        sources = [*self._engines(), "proxy", logs.SUPERVISOR]
        self.push_screen(LogScreen(self._watcher.record.name, sources, self.selected or sources[0]))

    def _engines(self) -> list[str]:
        return [each.name for each in self.snapshot.status.instances] if self.snapshot else []

    def _look(self) -> None:
        try:
            self.post_message(Seen(self._watcher.look()))
            seconds = min(_FIRST_FRAME_SECONDS, self._interval)
            while not self._has_ended.wait(seconds):
                self.post_message(Seen(self._watcher.look()))
                seconds = self._interval
        except Exception as error:
            self.post_message(Seen(error))

    def _draw(self) -> None:
        if self.snapshot:
            width, height = self.size
            lines = draw(self.snapshot, width, height - 1, self.selected, self._zoom)
            self._frame.show([*lines, *[[]] * (height - 1 - len(lines)), _hints(_KEYS)])


def _hints(keys: dict[str, str]) -> Line:
    return [
        part for key, does in keys.items() for part in (text(f" {key}", "bold"), text(f" {does}  ", "dim"))
    ]
