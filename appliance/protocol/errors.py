"""The one error type. Each interface only decides how to print it."""

from http import HTTPStatus
from typing import Self

from pydantic import BaseModel, ConfigDict

# Codes are stable: clients branch on them.
STATUS_BY_CODE = {
    "invalid_json": 400,
    "invalid_request": 400,
    "invalid_image": 400,
    "invalid_model_name": 400,
    "invalid_schema": 400,
    "context_length_exceeded": 400,
    "template_error": 400,
    "unsupported": 400,
    "missing_token": 401,
    "invalid_token": 401,
    "invalid_code": 401,
    "admin_required": 403,
    "host_not_allowed": 403,
    "origin_not_allowed": 403,
    "peer_not_allowed": 403,
    "https_required": 403,
    "hub_denied": 403,
    "not_found": 404,
    "model_not_found": 404,
    "method_not_allowed": 405,
    "request_timeout": 408,
    "cancelled": 409,
    "history_incomplete": 409,
    "idempotency_conflict": 409,
    "model_busy": 409,
    "model_changed": 409,
    "model_faulty": 409,
    "model_read_only": 409,
    "not_resumable": 409,
    "too_large": 413,
    "invalid_output": 422,
    "rate_limited": 429,
    "quota_exceeded": 429,
    "internal_error": 500,
    "store_damaged": 500,
    "backend_crashed": 502,
    "hub_error": 502,
    "upstream_error": 502,
    "backend_unavailable": 503,
    "engine_missing": 503,
    "insufficient_memory": 503,
    "load_failed": 503,
    "shutting_down": 503,
    "disk_full": 507,
}


class ProblemDetails(BaseModel):
    """An RFC 9457 problem."""

    model_config = ConfigDict(use_attribute_docstrings=True, defer_build=True)

    type: str = "about:blank"
    title: str
    status: int
    code: str
    """A stable name for the cause."""
    detail: str
    """What went wrong and what to do about it."""
    param: str | None = None
    """The request field at fault, where there is one."""


class Problem(Exception):
    """A failure that the caller is told about. `detail` says what to do."""

    def __init__(
        self,
        code: str,
        detail: str,
        *,
        param: str | None = None,
        retry_after: int | None = None,
        status: int | None = None,
    ) -> None:
        super().__init__(detail)
        self.code = code
        self.detail = detail
        self.param = param
        self.retry_after = retry_after
        self.status = status or STATUS_BY_CODE[code]

    @classmethod
    def from_details(cls, details: ProblemDetails) -> Self:
        return cls(details.code, details.detail, param=details.param, status=details.status)

    def details(self) -> ProblemDetails:
        return ProblemDetails(
            title=HTTPStatus(self.status).phrase,
            status=self.status,
            code=self.code,
            detail=self.detail,
            param=self.param,
        )


class Fatal(Exception):
    """A fault of the installation that no restart can mend. The message names the fix."""
