"""Why a request is not answered, in words that a client may see."""

import logging

import ppl_bandits as pb

log = logging.getLogger("ppl_bandits.service")
_LONGEST = 1000  # characters of a message, which may quote a whole body


class Refusal(Exception):  # noqa: N818
    """A status and a message, with the code under which OpenFeature knows the cause."""

    def __init__(self, status: int, message: str, code: str = "GENERAL") -> None:
        if len(message) > _LONGEST:  # the cause comes first and the fix last
            message = f"{message[: _LONGEST // 2]} ... {message[-_LONGEST // 2 :]}"
        super().__init__(message)
        self.status = status
        self.code = code


STORE_IS_DOWN = Refusal(
    503,
    "The store is unavailable, and this call may or may not have been stored. Send it again. A "
    "reward that has an event counts once.",
)


def refusal_of(error: Exception) -> Refusal:
    """Return what a client is told of an error. What it must not see goes to the log."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, pb.StoreError):
        return STORE_IS_DOWN
    if isinstance(error, pb.UnavailableError):
        return Refusal(503, str(error))
    if isinstance(error, ValueError):
        # A model's own error may go on over many lines, with pieces of its source.
        first_line = str(error).partition("\n")[0]
        return Refusal(400, first_line, "INVALID_CONTEXT")
    log.error("A request has failed.", exc_info=error)
    return Refusal(500, "The service has failed. Its log has the cause.")
