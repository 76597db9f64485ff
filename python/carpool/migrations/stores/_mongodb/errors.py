"""What each of MongoDB's errors calls for."""

from pymongo.errors import ConnectionFailure, DocumentTooLarge, OperationFailure, PyMongoError

from carpool.migrations.stores._protocol import Verdict

UNAUTHORIZED = 13
LOCK_TIMEOUT = 24
NAMESPACE_EXISTS = 48
WRITE_CONFLICT = 112
DUPLICATE_KEY = 11000

_NO_PRIMARY = 91, 189, 10107, 11600, 11602, 13435, 13436
_NO_MAJORITY = 64, 134
_NETWORK = 6, 7, 89, 262, 9001
_CURSOR_LOST = 43, 237
_VERDICTS = {
    **dict.fromkeys([50, 290], Verdict.TIMEOUT),
    **dict.fromkeys([146, 257, 292, 388, 10334], Verdict.TOO_LARGE),
    # 251 is a transaction that has expired, but also one lost in an election through no fault
    # of its own. So it halves the batch, and a single row gets more tries.
    **dict.fromkeys([LOCK_TIMEOUT, WRITE_CONFLICT, 251, 365, 11601], Verdict.CONFLICT),
    **dict.fromkeys([*_NO_PRIMARY, *_NO_MAJORITY, *_NETWORK, *_CURSOR_LOST], Verdict.RECONNECT),
}


class TryAgain(Exception):
    """A conflict that the store saw for itself."""


def verdict(error: BaseException) -> Verdict:
    if isinstance(error, TryAgain):
        return Verdict.CONFLICT
    if isinstance(error, DocumentTooLarge):
        return Verdict.TOO_LARGE
    if not isinstance(error, PyMongoError):
        return Verdict.FATAL
    if isinstance(error, ConnectionFailure) or error.has_error_label(
        "UnknownTransactionCommitResult"
    ):
        return Verdict.RECONNECT
    if isinstance(error, OperationFailure) and error.code in _VERDICTS:
        return _VERDICTS[error.code]
    return Verdict.CONFLICT if error.has_error_label("TransientTransactionError") else Verdict.FATAL


def complaint(error: BaseException) -> str:
    """The error in one line, without the reply and the settings that the driver appends."""
    text = str(error)
    for appendix in ", full error: ", " (configured timeouts: ", ", Timeout: ", "\n":
        text = text.partition(appendix)[0]
    return text.rstrip(". ")
