"""How far replicas are behind."""

import collections
import math
import time

from carpool.migrations._model.errors import SetupError
from carpool.migrations.stores._postgres.connection import PostgresConnection

# A receiver that replays nothing, such as a backup, has no replay_lsn and is no replica.
_OF_REPLICAS = """
SELECT pg_has_role('pg_read_all_stats', 'USAGE'), quote_ident(current_user),
  pg_current_wal_flush_lsn() - '0/0', min(replay_lsn) - '0/0',
  max(extract(epoch FROM replay_lag)) FILTER (WHERE replay_lsn < pg_current_wal_flush_lsn())
FROM pg_catalog.pg_stat_replication"""

_OF_ITSELF = """
SELECT pg_is_in_recovery(), EXISTS (SELECT FROM pg_catalog.pg_stat_wal_receiver),
  pg_last_wal_receive_lsn() - '0/0', pg_last_wal_replay_lsn() - '0/0',
  extract(epoch FROM now() - pg_last_xact_replay_timestamp())"""

_MOST_MARKS = 100_000


class LagWatch:
    """Remembers when the log reached each place.

    The server's own figure moves only when a replica reports, so it says too little of one that
    has fallen silent.
    """

    def __init__(self, connection: PostgresConnection) -> None:
        self._connection = connection
        self._marks = collections.deque[tuple[int, float]]()

    def _waited(self, written: int, replayed: int) -> float:
        """How long ago the oldest place that is yet to be replayed was first seen."""
        marks, now = self._marks, time.monotonic()
        if not marks or (marks[-1][0] < written and len(marks) < _MOST_MARKS):
            marks.append((written, now))
        while marks and marks[0][0] <= replayed:
            marks.popleft()
        return now - marks[0][1] if marks else 0.0

    def of_replicas(self) -> float:
        ((may_see, role, written, replayed, reported),) = self._connection.run(_OF_REPLICAS)
        if not may_see:
            raise SetupError(
                "max_lag needs a role that can see how far the replicas are behind. "
                f"Run: GRANT pg_read_all_stats TO {role}"
            )
        return max(self._waited(written, replayed or written), float(reported or 0))

    def of_itself(self) -> float:
        ((is_replica, streams, received, replayed, age),) = self._connection.run(_OF_ITSELF)
        if not is_replica:
            raise SetupError("a URL in replicas names a PostgreSQL server that is not a standby")
        if not streams or received is None:
            return math.inf
        waited = self._waited(received, replayed)
        return max(waited, float(age or 0)) if replayed < received else 0.0
