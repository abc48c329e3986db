"""Why a request gets no answer, in terms that both transports can give."""

from __future__ import annotations

import logging
from http import HTTPStatus

from tightrope.schemas.errors import TightropeError

TOO_LARGE = HTTPStatus(413)  # Its name differs between versions of Python.


class Refusal(Exception):
    """An error for the client, with the HTTP status that stands for it on either transport."""

    def __init__(self, message: str, status: HTTPStatus = HTTPStatus.BAD_REQUEST) -> None:
        super().__init__(message)
        self.status = status
        self.may_have_run = False  # If so, the client cannot know what state its sequence is in.
        self.closes_connection = status == HTTPStatus.REQUEST_TIMEOUT


def overloaded(cause: str) -> Refusal:
    """Refuse a request that may well work if it is sent again."""
    return Refusal(f"the server is busy: {cause}; try again shortly", HTTPStatus.SERVICE_UNAVAILABLE)


def server_fault(error: BaseException) -> Refusal:
    """Log an error that is not the client's doing, and give its answer. Only Tightrope's own messages are passed on."""
    log = logging.getLogger("tightrope")
    if isinstance(error, TightropeError):
        message = str(error)
        log.error("%s", message)
    elif isinstance(error, MemoryError):
        message = "the server ran out of memory"
        log.error("%s", message)
    else:
        message = "the server failed; see its log"
        log.error("%s", error, exc_info=error)
    return Refusal(message, HTTPStatus.INTERNAL_SERVER_ERROR)
