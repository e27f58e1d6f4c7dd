from typing import Any


class ApiError(Exception):
    """What a client is told in place of an answer."""

    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def bad_field(param: str, problem: str, code: str | None = None) -> ApiError:
    return ApiError(f"{param}: {problem}", param, code=code)


def unavailable(message: str) -> ApiError:
    return ApiError(message, status=503)
