"""Why a request gets no answer, in terms that both transports can give."""

from __future__ import annotations

from http import HTTPStatus

TOO_LARGE = HTTPStatus(413)  # Its name differs between versions of Python.


class Refusal(Exception):
    def __init__(self, message: str, status: HTTPStatus = HTTPStatus.BAD_REQUEST) -> None:
        super().__init__(message)
        self.status = status
        self.may_have_run = False  # If so, the client cannot know what state its sequence is in.


def overloaded(cause: str) -> Refusal:
    return Refusal(f"the server is busy: {cause}; try again shortly", HTTPStatus.SERVICE_UNAVAILABLE)
