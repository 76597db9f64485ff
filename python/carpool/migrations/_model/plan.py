"""What a migration walks, and in which order: what its checkpoints are positions in."""

from typing import NamedTuple


class Sorting(NamedTuple):
    """How one column's order departs from that of ascending integers."""

    column: str
    descending: bool = False
    nulls_first: bool = False  # only where an index can choose
    collation: str = ""  # as the database names it
    type: str = ""
