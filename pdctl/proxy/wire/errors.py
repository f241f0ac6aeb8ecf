"""What can go wrong on either side of the proxy."""

from enum import Enum

import orjson

_KINDS = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


class HttpError(Exception):
    """An answer of the proxy's own, in OpenAI's error format."""

    def __init__(self, status: int, message: str, headers: bytes = b"") -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.headers = headers

    @property
    def fields(self) -> dict[str, object]:
        kind = _KINDS.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"message": self.message, "type": kind, "param": None, "code": self.status}

    @property
    def body(self) -> bytes:
        return orjson.dumps({"error": self.fields})


class QuarantinedError(HttpError):
    """The official clients send a request again after 408, 409, 429 and 5xx, but not after 422."""

    def __init__(self, seconds: float) -> None:
        super().__init__(
            422,
            f"Engines died repeatedly while they ran this request, so it is refused for {seconds:.0f} s. "
            "Change its prompt or its parameters. The engines' logs say why they died.",
            b"x-should-retry: false\r\n",
        )


class UpstreamFault(Enum):
    UNREACHABLE = "unreachable"  # the request was never sent
    LOST = "lost"  # the connection broke with the request in flight
    SILENT = "silent"  # a deadline passed
    OVERDUE = "overdue"  # the server makes progress, but not on this request
    ERROR = "error"  # it answered, with a 5xx or with nonsense


class UpstreamError(Exception):
    """A server behind the proxy failed. The text is for the log, never for a client."""

    def __init__(self, fault: UpstreamFault, detail: str, status: int = 502) -> None:
        super().__init__(detail)
        self.fault = fault
        self.status = status
