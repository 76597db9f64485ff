"""How far a migration has come through one interval of its rows."""

import json
from dataclasses import dataclass, fields
from typing import Any, Self, TypeAlias

from carpool.migrations._model.state import Record

# A place in a scan's order: any JSON-ready value but None. It is lossless, and only the store
# looks inside. A row gives the same position each time it is read.
Position: TypeAlias = Any


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """How far one range, or one shard of it, has come on its way to `upper`."""

    part: int  # negative in the pass that verifies
    range_index: int
    upper: Position | None
    position: Position | None = None
    done: bool = False
    token: str | None = None
    version: int = 0  # goes up with every write, so that two writers cannot both succeed
    processed: int = 0
    changed: int = 0
    batches: int = 0
    retries: int = 0
    batch_size: int | None = None
    limiting: str | None = None
    updated_at: int = 0

    @classmethod
    def for_verifying(cls, range_index: int) -> Self:
        """It gets its `upper` when its turn comes, so as to cover the rows inserted until then."""
        return cls(part=-1 - range_index, range_index=range_index, upper=None)

    @property
    def verifying(self) -> bool:
        return self.part < 0

    @property
    def turn(self) -> tuple[bool, int]:
        """Checkpoints are finished in this order. Those with the same turn may run at once."""
        return self.verifying, self.range_index

    @classmethod
    def of(cls, record: Record) -> Self:
        values = {field.name: record[field.name] for field in fields(cls)}
        values |= {name: json.loads(values[name]) for name in ("position", "upper")}
        values["done"] = bool(values["done"])
        return cls(**values)

    def record(self) -> Record:
        encoded = {"position": json.dumps(self.position), "upper": json.dumps(self.upper)}
        return vars(self) | encoded | {"done": int(self.done)}
