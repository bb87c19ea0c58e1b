"""A progress bar on standard error, with the time left and the steps a second."""

import contextlib
import sys
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress_bar(show: bool | None, title: str, steps: int) -> Iterator[Callable[[int], None]]:
    """Yields `advance(steps)`, which any thread may call. With `show=None` only a terminal gets a bar."""
    if not (sys.stderr.isatty() if show is None else show) or not steps:
        yield lambda steps: None
        return

    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.fields[rate]}"),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    with progress.Progress(*columns, console=Console(stderr=True), refresh_per_second=4) as bar:
        task = bar.add_task(title, total=steps, rate="compiling", start=False)

        def advance(steps: int) -> None:
            bar.start_task(task)
            shown = bar.tasks[0]
            rate = (
                f"{(shown.completed + steps) / shown.elapsed:,.0f} steps/s" if steps and shown.elapsed else ""
            )
            bar.update(task, advance=steps, rate=rate)

        yield advance
