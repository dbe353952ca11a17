"""Errors that are reported to the user without a traceback."""


class UserError(Exception):
    """Invalid input or configuration. The message says what to change."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class NoNewDataError(UserError):
    """There are no new events to train on. A scheduled job need not fail for it."""


class OverloadedError(Exception):
    """A queue or buffer is full. The caller should retry later."""


def check_format_version(
    source: object, actual: int, supported: int, error_type: type[UserError] = UserError
) -> None:
    if actual > supported:
        raise error_type(
            f"{source} has format version {actual}, and this release reads up to {supported}:"
            " upgrade ccformer"
        )
