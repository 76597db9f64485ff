"""`Status.cursor`: what is left of a scan, as text that can be pasted."""

import base64
import json
import zlib
from dataclasses import dataclass
from typing import Self

from carpool.migrations._model import format_1
from carpool.migrations._model.checkpoint import Position
from carpool.migrations._model.errors import SetupError, shown
from carpool.migrations._model.plan import Plan, digest
from carpool.migrations._model.state import FORMAT_VERSION

_LONGEST = 1 << 20


@dataclass(frozen=True)
class Cursor:
    version: int  # the format of the state that it came from
    scan_digest: str
    range_index: int
    # What is left of that range, as [after, upper] pairs. No upper means the range's end.
    intervals: list[list[Position | None]]

    def dumps(self) -> str:
        text = json.dumps([self.version, self.scan_digest, self.range_index, self.intervals])
        return base64.urlsafe_b64encode(zlib.compress(text.encode())).decode().rstrip("=")

    @classmethod
    def loads(cls, text: str, plan: Plan) -> Self:
        """Raises `SetupError` unless `text` holds positions in `plan`."""
        match _unpack(text):
            case [int(version), *_] if version > FORMAT_VERSION:
                raise SetupError("cursor comes from a newer release of carpool. Upgrade carpool.")
            case [int(version), str(found), int(index), list(intervals)] if (
                version > 0
                and index >= 0
                and intervals
                and all(isinstance(pair, list) and len(pair) == 2 for pair in intervals)
            ):
                wanted = digest(format_1.plan_text(plan)) if version == 1 else plan.scan_digest
                if found != wanted or index >= max(len(plan.order), 1):
                    raise SetupError(
                        "cursor comes from a migration with another table or other ranges"
                    )
                return cls(version, found, index, intervals)
        raise SetupError(f"cursor={shown(text)} is not a cursor that status gave")


def _unpack(text: str) -> object:
    inflater = zlib.decompressobj()
    try:
        packed = base64.urlsafe_b64decode(text.strip()[:_LONGEST] + "==")
        inflated = inflater.decompress(packed, _LONGEST)
        return json.loads(inflated) if inflater.eof else None
    except (ValueError, RecursionError, zlib.error):
        return None
