"""Sending a statement now and taking its result later, so that Python can work meanwhile.

psycopg's pipeline mode would not do: it withholds the message that ends a statement, and until
then the server does not time out a client that has frozen.
"""

import selectors
from collections.abc import Callable, Sequence

import psycopg
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGconn, PGresult


def send(wire: PGconn, sql: str, params: Sequence[str] = ()) -> None:
    if any("\0" in param for param in params):
        raise psycopg.DataError("PostgreSQL text cannot hold the character NUL")
    wire.send_query_params(sql.encode(), [param.encode() for param in params])
    _wait(wire, selectors.EVENT_READ | selectors.EVENT_WRITE, wire.flush)


def receive(wire: PGconn) -> PGresult:
    results: list[PGresult] = []
    try:
        while True:
            _wait(wire, selectors.EVENT_READ, wire.is_busy)
            if (result := wire.get_result()) is None:
                return results[-1]
            results.append(result)
    finally:
        # A server that hangs up says why first, which tells more than the lost connection does.
        for result in results:
            if result.status == ExecStatus.FATAL_ERROR:
                raise psycopg.errors.error_from_result(result)


def _wait(wire: PGconn, events: int, is_needed: Callable[[], int]) -> None:
    if is_needed():
        with selectors.DefaultSelector() as selector:
            selector.register(wire.socket, events)
            wire.consume_input()
            while is_needed():
                selector.select()
                wire.consume_input()
