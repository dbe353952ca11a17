"""The options of every command that reads a log."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from ccformer.cli.options import split_names
from ccformer.data.source import DEFAULT_INVALID_ROWS_FILE, LogSource, Shape

_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}


def _make_option(help: str, metavar: str) -> Any:
    return typer.Option(help=help, metavar=metavar, show_default=False)


def make_time_option(help: str) -> Any:
    def parse_option(text: str) -> int:
        from ccformer.features.timestamps import parse_timestamp

        try:
            return parse_timestamp(text)
        except ValueError as error:
            raise typer.BadParameter(f"{text!r} {error}") from None

    return typer.Option(help=help, metavar="TIME", show_default=False, parser=parse_option)


def _build_source(
    events: Annotated[
        list[Path] | None,
        typer.Argument(help="The log: CSV, TSV, JSON Lines or Parquet files, or directories."),
    ] = None,
    items: Annotated[
        list[Path] | None, _make_option("Item features. Several files are merged by id.", "FILE")
    ] = None,
    users: Annotated[
        list[Path] | None, _make_option("User features. Several files are merged by id.", "FILE")
    ] = None,
    tasks: Annotated[
        list[str] | None,
        _make_option('Actions to predict, or conditions: "click,liked=rating>=4".', "A,B"),
    ] = None,
    context: Annotated[
        list[str] | None, _make_option("Event columns that are model inputs.", "A,B")
    ] = None,
    item_features: Annotated[
        list[str] | None, _make_option("Event columns that describe the item.", "A,B")
    ] = None,
    ignore: Annotated[
        list[str] | None, _make_option("Columns to exclude, in any file.", "A,B")
    ] = None,
    kinds: Annotated[
        list[str] | None,
        _make_option("Set a kind: category, list, number, date, words, vector or text.", "A=KIND"),
    ] = None,
    shape: Annotated[
        Shape | None, _make_option("Override the inferred shape: impressions or actions.", "SHAPE")
    ] = None,
    user_column: Annotated[str | None, _make_option("Instead of user_id.", "NAME")] = None,
    item_column: Annotated[
        str | None, _make_option("Instead of item_id. A nested key is written a.b.", "NAME")
    ] = None,
    time_column: Annotated[str | None, _make_option("Instead of timestamp.", "NAME")] = None,
    action_column: Annotated[str | None, _make_option("Instead of action.", "NAME")] = None,
    request_column: Annotated[str | None, _make_option("Instead of request_id.", "NAME")] = None,
    shown_column: Annotated[
        str | None, _make_option("The list of shown items, with one row per page.", "NAME")
    ] = None,
    clicked_column: Annotated[
        str | None, _make_option("The list of clicked items, with --shown-column.", "NAME")
    ] = None,
    item_time_column: Annotated[
        str | None, _make_option("The time from which a row of --items is valid.", "NAME")
    ] = None,
    columns: Annotated[
        list[str] | None, _make_option("All column names of a log without a header.", "A,B")
    ] = None,
    item_file_columns: Annotated[
        list[str] | None, _make_option("All column names of --items without a header.", "A,B")
    ] = None,
    time_format: Annotated[
        str | None, _make_option('A strptime format for times: "%d/%m/%Y %H:%M".', "FORMAT")
    ] = None,
    time_zone: Annotated[
        str, _make_option("For times without an offset: Europe/Paris.  [default: UTC]", "ZONE")
    ] = "UTC",
    decimal_mark: Annotated[
        Literal[".", ","] | None,
        _make_option('"." or ",". The other one then separates thousands.', "MARK"),
    ] = None,
    delimiter: Annotated[
        str | None, _make_option("The CSV delimiter: up to 4 bytes, tab or space.", "TEXT")
    ] = None,
    quote: Annotated[str | None, _make_option("The CSV quote character, or none.", "CHAR")] = None,
    encoding: Annotated[str, _make_option("For text that is not UTF-8: cp1252.", "NAME")] = "utf-8",
    skip_invalid_rows: Annotated[
        bool, typer.Option("--skip-invalid-rows", help="Leave out invalid rows, and count them.")
    ] = False,
    invalid_rows_file: Annotated[
        Path, typer.Option(help="Where --skip-invalid-rows writes them.", metavar="FILE")
    ] = DEFAULT_INVALID_ROWS_FILE,
) -> LogSource:
    delimiter = _DELIMITER_NAMES.get(delimiter or "", delimiter)
    quote = "" if quote == "none" else quote
    if delimiter is not None and not (0 < len(delimiter.encode()) <= 4 and "\n" not in delimiter):
        raise typer.BadParameter("expected 1 to 4 bytes", param_hint="--delimiter")
    if quote and (len(quote.encode()) > 1 or quote.isspace() or quote in (delimiter or ",;|:")):
        raise typer.BadParameter("expected one character, not a delimiter", param_hint="--quote")
    return LogSource(
        events=tuple(events or ()),
        items=tuple(items or ()),
        users=tuple(users or ()),
        tasks=_join_names(tasks),
        context=_join_names(context),
        item_features=_join_names(item_features),
        ignore=_join_names(ignore),
        kinds=_join_names(kinds),
        shape=shape,
        user_column=user_column,
        item_column=item_column,
        time_column=time_column,
        action_column=action_column,
        request_column=request_column,
        shown_column=shown_column,
        clicked_column=clicked_column,
        item_time_column=item_time_column,
        columns=_join_names(columns),
        item_file_columns=_join_names(item_file_columns),
        time_format=time_format,
        time_zone=time_zone,
        decimal_mark=decimal_mark,
        delimiter=delimiter,
        quote=quote,
        encoding=encoding,
        skip_invalid_rows=skip_invalid_rows,
        invalid_rows_file=invalid_rows_file,
    )


def _join_names(options: list[str] | None) -> tuple[str, ...]:
    return tuple(split_names(",".join(options or ())))


def add_log_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's `source` parameter with the EVENTS argument and the options above."""
    log_parameters = inspect.signature(_build_source).parameters
    own_parameters = inspect.signature(command, eval_str=True).parameters

    @functools.wraps(command)
    def run_command(**values: Any) -> None:
        source = _build_source(**{name: values.pop(name) for name in log_parameters})
        command(source=source, **values)

    parameters = [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, own_parameter in own_parameters.items()
        for parameter in (log_parameters.values() if name == "source" else [own_parameter])
    ]
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command
