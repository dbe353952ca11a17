"""One module per command or group. Each exposes a Typer `app` and imports lazily."""
