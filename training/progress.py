"""The progress bar."""

from rich.console import Console
from rich.progress import Progress, TextColumn, TimeElapsedColumn


def create_progress_bar(is_visible: bool) -> Progress:
    return Progress(
        *Progress.get_default_columns(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[note]}"),
        console=Console(stderr=True),
        disable=not is_visible,
        refresh_per_second=2,
    )
