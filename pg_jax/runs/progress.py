"""A progress bar on standard error, with the time left and the steps a second."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any


class Bar:
    """Counts steps, from any thread. Without a `display` it shows nothing."""

    def __init__(self, display: Any = None) -> None:
        self._display, self._done_before = display, 0

    def start(self) -> None:
        """Starts the clock, once the programs are compiled."""
        if self._display is not None:
            self._display.reset(self._display.task_ids[0], rate="")

    def skip(self, steps: int) -> None:
        """Counts steps that come from a checkpoint, and so add nothing to the rate."""
        self._done_before += steps
        self.advance(steps)

    def advance(self, steps: int) -> None:
        if self._display is not None:
            task = self._display.tasks[0]
            rate = (task.completed + steps - self._done_before) / max(task.elapsed, 1e-9)
            self._display.update(task.id, advance=steps, rate=f"{rate:,.0f} steps/s")


@contextlib.contextmanager
def progress_bar(show: bool | None, title: str, steps: int) -> Iterator[Bar]:
    """A bar over `steps`. With `show=None`, only a terminal gets one."""
    if not (sys.stderr.isatty() if show is None else show) or not steps:
        yield Bar()
        return

    from rich import progress
    from rich.console import Console

    display = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.fields[rate]}"),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(stderr=True),
        refresh_per_second=4,
        # Logging points of a long run are far apart, and the time left needs two within this many seconds.
        speed_estimate_period=24 * 3600,
        redirect_stdout=sys.stdout.isatty(),
    )
    with display:
        display.add_task(title, total=steps, rate="compiling", start=False)
        yield Bar(display)
