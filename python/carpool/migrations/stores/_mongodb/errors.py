"""What each of MongoDB's errors calls for."""

from pymongo.errors import (
    ConfigurationError,
    ConnectionFailure,
    DocumentTooLarge,
    OperationFailure,
    PyMongoError,
)

from carpool.migrations._model.errors import SchemaChanged, SetupError, UnreachableError
from carpool.migrations.stores._protocol import ErrorClass

UNAUTHORIZED = 13
LOCK_TIMEOUT = 24
NAMESPACE_EXISTS = 48
WRITE_CONFLICT = 112
DUPLICATE_KEY = 11000

_NO_PRIMARY = 91, 189, 10107, 11600, 11602, 13435, 13436
_NO_MAJORITY = 64, 134
_NETWORK = 6, 7, 89, 262, 9001
_CURSOR_LOST = 43, 237
_LOGIN_EXPIRED = 18  # on a new connection of a client that had logged in
_OVERLOADED = 462
_OUT_OF_SPACE = 12501, 14031
# The driver says this of a connection that it made before the server had joined its replica set.
_STILL_STARTING = "Sessions are not supported"
_WAIT_LABELS = "UnknownTransactionCommitResult", "SystemOverloadedError"
_ERROR_CLASSES = {
    **dict.fromkeys([50, 290], ErrorClass.TIMEOUT),
    **dict.fromkeys([146, 257, 292, 388, 10334], ErrorClass.TOO_LARGE),
    # 251 is a transaction that has expired, but also one lost in an election through no fault
    # of its own. So it halves the batch, and a single row gets more tries.
    **dict.fromkeys([LOCK_TIMEOUT, WRITE_CONFLICT, 251, 365, 11601], ErrorClass.CONFLICT),
    **dict.fromkeys([*_NO_PRIMARY, *_NO_MAJORITY, *_NETWORK, *_CURSOR_LOST], ErrorClass.RECONNECT),
    **dict.fromkeys([_LOGIN_EXPIRED, _OVERLOADED], ErrorClass.RECONNECT),
    **dict.fromkeys(_OUT_OF_SPACE, ErrorClass.HALT),
}


class TryAgain(Exception):
    """A conflict that the store saw for itself."""


class Halt(SetupError):
    """Nothing can go on, whatever the document."""


class LoginRefused(Halt, UnreachableError):
    """A new client was turned away, so asking for the URL again has not helped."""


def classify(error: BaseException) -> ErrorClass:
    if isinstance(error, TryAgain | SchemaChanged):
        return ErrorClass.CONFLICT
    if isinstance(error, Halt):
        return ErrorClass.HALT
    if isinstance(error, UnreachableError):
        return ErrorClass.RECONNECT
    if isinstance(error, DocumentTooLarge):
        return ErrorClass.TOO_LARGE
    if not isinstance(error, PyMongoError):
        return ErrorClass.FATAL
    if isinstance(error, ConnectionFailure) or any(map(error.has_error_label, _WAIT_LABELS)):
        return ErrorClass.RECONNECT
    if isinstance(error, ConfigurationError) and str(error).startswith(_STILL_STARTING):
        return ErrorClass.RECONNECT
    if isinstance(error, OperationFailure) and error.code in _ERROR_CLASSES:
        return _ERROR_CLASSES[error.code]
    return (
        ErrorClass.CONFLICT
        if error.has_error_label("TransientTransactionError")
        else ErrorClass.FATAL
    )


def is_refusal(error: OperationFailure) -> bool:
    """Of an error from logging in. Hosted servers have codes of their own for a wrong password."""
    return error.code == _LOGIN_EXPIRED or classify(error) is ErrorClass.FATAL


def complaint(error: BaseException) -> str:
    """The error in one line, without the reply and the settings that the driver appends."""
    text = str(error)
    for appendix in ", full error: ", " (configured timeouts: ", ", Timeout: ", "\n":
        text = text.partition(appendix)[0]
    return text.rstrip(". ")
