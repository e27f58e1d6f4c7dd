"""Why MLflow did not take a run, and so whether to send it again. No text here holds credentials."""

import re
from http import HTTPStatus

from sqlalchemy.exc import SQLAlchemyError

from servetune.tuner.base.causes import causes

_PASSING = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
_OF_CREDENTIALS = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
_OF_THE_ADDRESS = (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED)
_STATUS_IN_TEXT = re.compile(r"failed with error code (\d+) != ")


class TrackingDown(Exception):
    """No run can be sent for now. The text goes on from "MLflow at ADDRESS"."""


class RunRefused(Exception):
    """This run will never be taken, though others may be."""


def why_not_taken(error: Exception, cause: str) -> TrackingDown | RunRefused:
    """`cause` is the error's text, as it may be shown."""
    status = _status_of(error)
    if status in _OF_CREDENTIALS:
        return TrackingDown(
            f"denies access ({cause}). Check the credentials in tracking.uri, or in "
            "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or in MLFLOW_TRACKING_TOKEN."
        )
    if status in _OF_THE_ADDRESS and getattr(error, "error_code", None) != "RESOURCE_DOES_NOT_EXIST":
        return TrackingDown(f"does not answer as MLflow does ({cause}). Check tracking.uri.")
    if status and 400 <= status < 500 and status not in _PASSING:
        return RunRefused(cause)
    return TrackingDown(f"cannot be reached ({cause}).")


def _status_of(error: Exception) -> int | None:
    if any(isinstance(cause, SQLAlchemyError) for cause in causes(error)):  # MLflow calls those bad requests
        return None
    if (response := getattr(error, "response", None)) is not None:  # from the upload of an artifact
        return getattr(response, "status_code", None)
    if in_text := _STATUS_IN_TEXT.search(str(error)):  # MLflow has no code for many a proxy's status
        return int(in_text[1])
    return int(error.get_http_status_code()) if hasattr(error, "get_http_status_code") else None
