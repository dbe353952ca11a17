"""The exceptions that the clients raise."""


class ClientError(Exception):
    """The base class of ApiError and TransportError."""


class TransportError(ClientError):
    """No usable response arrived, even after retries. A write may or may not have been applied."""


class ApiError(ClientError):
    """The server responded with an error status."""

    def __init__(
        self,
        status_code: int,
        message: str,
        field: str | None = None,
        request_id: str | None = None,
        retry_after_seconds: float | None = None,
    ) -> None:
        super().__init__(status_code, message, field, request_id, retry_after_seconds)
        self.status_code, self.message = status_code, message
        self.field = field
        """The path of the invalid request field, such as `events.3.actions`."""
        self.request_id = request_id
        """Identifies the request in the server's log."""
        self.retry_after_seconds = retry_after_seconds

    def __str__(self) -> str:
        field = f"{self.field}: " if self.field else ""
        request_id = f", request_id {self.request_id}" if self.request_id else ""
        return f"{field}{self.message} (HTTP {self.status_code}{request_id})"
