"""The row that is being migrated, for the live writer to aim at.

A module of its own, since the code of a migration's module is copied to its shards.
"""

import ctypes

# A runner swaps in memory that it shares with the writer.
row = ctypes.c_long()
