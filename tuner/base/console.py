"""Results go to stdout, and progress and messages to stderr. Users' text is never read as markup."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

results = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
_messages = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(message: str, style: str | None = None) -> None:
    _messages.print(message, style=style)


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[float], None]]:
    """Yields a function that takes the fraction done."""
    columns = TextColumn(title, markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    # Drawing rarely leaves the cores to a measurement on the CPU.
    with Progress(*columns, console=_messages, refresh_per_second=2) as progress:
        task = progress.add_task(title, total=1)
        yield lambda fraction: progress.update(task, completed=fraction)
        progress.update(task, completed=1)
