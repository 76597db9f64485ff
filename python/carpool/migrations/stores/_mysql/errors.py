"""What each of the server's error numbers means for a batch."""

import pymysql

from carpool.migrations._model.errors import UnreachableError
from carpool.migrations.stores._protocol import ErrorClass

DUPLICATE_KEY = 1062
UNKNOWN_DATABASE = 1049
UNKNOWN_COLUMN = 1054
NO_SUCH_TABLE = 1146
PACKET_TOO_LARGE = 1153
LOCK_WAIT_TIMEOUT = 1205
INTERRUPTED = 1317
STATEMENT_LOGGING = 1665
CANNOT_CONNECT = 2003
LOST = 2013
# Of a database, a table, a column, or a statement that takes a global privilege.
DENIED = 1044, 1142, 1143, 1227

_NUMBERS = {
    ErrorClass.TIMEOUT: (
        INTERRUPTED,
        1969,  # max_statement_time
        3024,  # max_execution_time
    ),
    ErrorClass.CONFLICT: (
        LOCK_WAIT_TIMEOUT,
        1020,  # the row has changed since it was read
        1213,  # a deadlock, or Galera's certification
        1412,  # the table was rebuilt under the statement
        3101,  # group replication's certification
        3572,  # NOWAIT
    ),
    ErrorClass.TOO_LARGE: (
        PACKET_TOO_LARGE,
        1197,  # max_binlog_cache_size
        1206,  # no room for more locks
        3100,  # group replication's limit on a transaction's size
    ),
    ErrorClass.RECONNECT: (
        *(CANNOT_CONNECT, 2006, LOST),
        *(1040, 1203, 1226),  # too many connections
        *(1158, 1159, 1160, 1161),  # the server could not read from or write to the network
        1047,  # a Galera node that is not ready
        1053,  # shutting down
        1927,  # killed
        4031,  # idle for too long
        *(1290, 1836),  # read-only, as after a failover
    ),
    ErrorClass.HALT: (
        *(3, 1021, 1030, 1114),  # a full or failing disk
        2026,  # no TLS, where the URL requires it
        *(1045, UNKNOWN_DATABASE, 1862, 3118, 4151),  # a refused login
        1792,  # transactions are read-only
    ),
}
_ERROR_CLASSES = {
    number: error_class for error_class, numbers in _NUMBERS.items() for number in numbers
}


def number_of(error: BaseException) -> int | None:
    is_numbered = isinstance(error, pymysql.Error) and error.args and type(error.args[0]) is int
    return error.args[0] if is_numbered else None


def message_of(error: BaseException) -> str:
    """Without the number, which the driver prints as the first of a tuple."""
    return str(error if number_of(error) is None else error.args[-1])


def classify(error: BaseException) -> ErrorClass:
    if isinstance(error, UnreachableError):
        return ErrorClass.RECONNECT
    return _ERROR_CLASSES.get(number_of(error) or 0, ErrorClass.FATAL)
