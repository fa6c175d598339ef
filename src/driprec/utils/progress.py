"""Progress bars, on a terminal only."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console


@cache
def get_error_console() -> Console:
    """Return the console that progress bars and warnings share, so that their output does not overlap."""
    from rich.console import Console

    return Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextmanager
def show_spinner(description: str) -> Iterator[None]:
    """Show the elapsed time of work whose length is unknown. Progress bars appear below it."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

    columns = SpinnerColumn("line"), description, TimeElapsedColumn()
    with Progress(*columns, console=get_error_console(), transient=True, redirect_stdout=False) as spinner:
        spinner.add_task(description, total=None)
        yield


def track_progress[T](steps: Sequence[T], description: str) -> Iterator[T]:
    if len(steps) < 2 or not sys.stderr.isatty():
        yield from steps
        return
    from rich.progress import Progress

    # Standard output may be a pipe that receives data while the bar is displayed.
    with Progress(console=get_error_console(), transient=True, redirect_stdout=False) as bar:
        yield from bar.track(steps, description=description)
