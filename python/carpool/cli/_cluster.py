"""`--scheduler`: shards on a Dask cluster."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Executor
from typing import Any

from carpool.cli._terminal import needs_extra
from carpool.migrations import SetupError

_CONNECT_SECONDS = 10


@contextlib.contextmanager
def cluster(address: str) -> Iterator[tuple[Executor, int]]:
    """The executor of a Dask cluster, and how many workers that has."""
    with needs_extra("dask", "--scheduler"):
        from distributed import Client
        from distributed.comm.addressing import resolve_address
    connect: Any = Client
    try:
        # Given an address that it cannot read, a client takes 20 s to clean up after itself.
        resolve_address(address := address.strip())
        client = connect(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        kind = ConnectionError if isinstance(error, OSError) else SetupError
        raise kind(f"cannot connect to the Dask scheduler at {address}: {error}") from None
    with client:
        yield client.get_executor(), len(client.nthreads())
