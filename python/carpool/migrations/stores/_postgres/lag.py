"""Where a primary's replicas stand, and where a standby itself does."""

import collections
import math

from carpool.migrations._model.errors import SetupError
from carpool.migrations.stores._lag import Primary, Replica
from carpool.migrations.stores._postgres.connection import PostgresConnection

_SERVER = """
SELECT pg_has_role('pg_read_all_stats', 'USAGE'), quote_ident(current_user),
  EXISTS (SELECT FROM pg_catalog.pg_proc WHERE proname = 'aurora_replica_status'),
  current_setting('neon.timeline_id', true) IS NOT NULL"""
_CLUSTER = "(SELECT system_identifier::text FROM pg_control_system())"

# A receiver that replays nothing, such as a backup, is no replica, and nor is Neon's storage.
# A slot without a receiver stands for one that is away, unless it is unused or was given up.
_OF_REPLICAS = f"""
SELECT {_CLUSTER}, pg_current_wal_flush_lsn() - '0/0';
SELECT slot_name, application_name, pid IS NOT NULL,
  extract(epoch FROM CASE WHEN replay_lsn < pg_current_wal_flush_lsn() THEN replay_lag END),
  coalesce(write_lsn, replay_lsn, confirmed_flush_lsn, restart_lsn) - '0/0',
  coalesce(replay_lsn, confirmed_flush_lsn, restart_lsn) - '0/0'
FROM pg_catalog.pg_stat_replication FULL JOIN pg_catalog.pg_replication_slots ON pid = active_pid
WHERE (replay_lsn IS NOT NULL
    OR restart_lsn IS NOT NULL AND wal_status <> 'lost'
      AND (database = current_database() OR slot_type = 'physical' AND pid IS NULL))
  AND application_name IS DISTINCT FROM 'walproposer'
  AND coalesce(slot_name, '') NOT IN ('wal_proposer_slot', 'wal_retention_slot')
ORDER BY pid"""

_OF_ITSELF = f"""
SELECT pg_is_in_recovery(), {_CLUSTER}, EXISTS (SELECT FROM pg_catalog.pg_stat_wal_receiver),
  pg_last_wal_receive_lsn() - '0/0', pg_last_wal_replay_lsn() - '0/0',
  extract(epoch FROM now() - pg_last_xact_replay_timestamp())"""


class Replicas:
    """Remembers those without a slot, which leave no trace when their connection ends."""

    def __init__(self, connection: PostgresConnection) -> None:
        self._connection = connection
        self._hides_standbys: bool | None = None
        self._without_slots: dict[str, Replica] = {}

    def _check_server(self) -> bool:
        ((may_see, role, is_aurora, is_neon),) = self._connection.run(_SERVER)
        if is_aurora or self._connection.is_yugabyte:
            product = "Aurora" if is_aurora else "YugabyteDB"
            raise SetupError(
                f"max_lag cannot see the replicas of {product}, which follow no PostgreSQL log. "
                "Give run a throttle that asks the server's own figure."
            )
        if not may_see:
            raise SetupError(
                "max_lag needs a role that can see how far the replicas are behind. "
                f"Run: GRANT pg_read_all_stats TO {role}"
            )
        return bool(is_neon)

    def look(self, *, has_named_replicas: bool) -> Primary:
        if self._hides_standbys is None:
            self._hides_standbys = self._check_server()
        cursor = self._connection.run(_OF_REPLICAS)
        ((cluster, written),) = cursor.fetchall()
        cursor.nextset()
        replicas = {
            name: last._replace(name=f"{name}, which has disconnected", reported=math.inf)
            for name, last in self._without_slots.items()
        }
        namesakes = collections.Counter[str]()
        for slot, application, is_connected, reported, received, applied in cursor.fetchall():
            namesakes[application] += slot is None
            name = f"slot {slot!r}" if slot else f"standby {application!r} {namesakes[application]}"
            # One that is away has nothing to report, and is as far behind as its slot shows.
            lag = float(reported or 0) if is_connected or applied >= written else math.inf
            replicas[name] = Replica(name, lag, int(received), int(applied))
            if slot is None:
                self._without_slots[name] = replicas[name]
        if self._hides_standbys and not (replicas or has_named_replicas):
            raise SetupError(
                "a Neon primary does not know of its read replicas. "
                "Give max_lag their URLs, as replicas=[url, ...] or with --replica."
            )
        return Primary(list(replicas.values()), cluster, int(written))


def as_replica(connection: PostgresConnection, shown: object, cluster: str) -> Replica:
    ((is_standby, own_cluster, streams, received, applied, age),) = connection.run(_OF_ITSELF)
    if not is_standby or own_cluster != cluster:
        raise SetupError(f"{shown} is not a standby of this database, so max_lag cannot watch it")
    if not streams or received is None:
        return Replica(str(shown), math.inf)
    reported = float(age or 0) if applied < received else 0.0
    return Replica(str(shown), reported, int(max(received, applied)), int(applied))
