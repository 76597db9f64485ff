"""Creating carpool's tables so that they do no harm: no subscriber stops, and no role sees in."""

from collections.abc import Sequence

from carpool.migrations._model.errors import SetupError
from carpool.migrations.stores._postgres.connection import PostgresConnection
from carpool.migrations.stores._postgres.dialect import DIALECT, quoted

_IN_SCHEMA = """ OR oid IN (
  SELECT pnpubid FROM pg_catalog.pg_publication_namespace
  JOIN pg_catalog.pg_namespace n ON n.oid = pnnspid WHERE nspname = {schema})"""

# CREATE SCHEMA IF NOT EXISTS would need the right to create one even where it exists.
_SCHEMA = """
BEGIN
  IF NOT EXISTS (SELECT FROM pg_catalog.pg_namespace WHERE nspname = {schema}) THEN
    CREATE SCHEMA {name};
  END IF;
END
"""

# Default privileges never grant a column, so that marks the roles that were let in on purpose.
_MARK = "GRANT UPDATE (format_version) ON {first} TO {role}"
_ACCESS = """
DECLARE
  runners oid[] := ARRAY(
    SELECT relowner FROM pg_catalog.pg_class WHERE oid = {first}::regclass
    UNION SELECT grantee FROM pg_catalog.pg_attribute, aclexplode(attacl)
    WHERE attrelid = {first}::regclass
      AND attname = 'format_version' AND privilege_type = 'UPDATE');
  state record;
  who record;
BEGIN
  FOR state IN SELECT oid::regclass AS name, relowner, relacl, relnamespace::regnamespace AS home
    FROM pg_catalog.pg_class WHERE oid = ANY (ARRAY[
      {tables}]::regclass[])
  LOOP
    IF NOT pg_has_role(state.relowner, 'USAGE') THEN
      RAISE insufficient_privilege USING MESSAGE = 'must be owner of table ' || state.name;
    END IF;
    FOR who IN SELECT id, CASE id WHEN 0 THEN 'PUBLIC' ELSE id::regrole::text END AS name
      FROM (SELECT grantee FROM aclexplode(state.relacl) UNION SELECT unnest(runners)) AS roles (id)
      WHERE id <> state.relowner
    LOOP
      IF who.id <> ALL (runners) THEN
        EXECUTE format('REVOKE ALL ON %s FROM %s CASCADE', state.name, who.name);
        CONTINUE;
      END IF;
      EXECUTE format('GRANT SELECT, INSERT, UPDATE, DELETE ON %s TO %s', state.name, who.name);
      IF NOT has_schema_privilege(who.id, state.home, 'USAGE') THEN
        EXECUTE format('GRANT USAGE ON SCHEMA %s TO %s', state.home, who.name);
      END IF;
    END LOOP;
  END LOOP;
END
"""


def check_unpublished(connection: PostgresConnection, schema: str, command: str) -> None:
    sql = "SELECT pubname FROM pg_catalog.pg_publication WHERE puballtables"
    if connection.driver.info.server_version >= 150_000:
        sql += _IN_SCHEMA.format(schema=quoted(schema))
    if found := connection.run(sql).fetchone():
        raise SetupError(
            f"carpool's tables would join the publication {found[0]!r}, and replication would stop "
            f"at a subscriber that lacks them. Run `{command}` on each subscriber, and then on "
            "this database. With --sql it prints the statements instead."
        )


def create_schema(schema: str) -> str:
    return _block(_SCHEMA.format(schema=quoted(schema), name=DIALECT.quote(schema)))


def restrict(first: str, tables: Sequence[str], roles: Sequence[str]) -> list[str]:
    """Leave the tables to their owner, these roles, and the roles that were named before."""
    marks = [_MARK.format(first=first, role=DIALECT.quote(role)) for role in roles]
    listed = ",\n      ".join(map(quoted, tables))
    return [*marks, _block(_ACCESS.format(first=quoted(first), tables=listed))]


def _block(body: str) -> str:
    tag = "$carpool$"
    while tag in body:
        tag = f"{tag[:-1]}_$"
    return f"DO {tag}{body}{tag}"
