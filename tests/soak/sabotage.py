"""Two ways to break a runner, which the checker must catch. Each is called in the runner."""

import asyncio

from carpool.migrations._engine import lease, ledger, loop
from carpool.migrations._engine.session import transaction


def token_check_off():
    lease.Lease.owns = lambda self, token: True
    ledger.fence = lambda lease, checkpoint: {}
    # The history's key is the checkpoint's version, so it too would stop a stale runner.
    ledger.add_attempts = lambda *_: asyncio.sleep(0)


def checkpoint_after_commit():
    async def commit_apart(store, mode, time_limit, apply, save):
        async with transaction(store, mode, time_limit):
            result = await apply()
        await asyncio.sleep(0.005)  # so that a short campaign is enough to strike here
        async with transaction(store, mode, time_limit):
            return await save(result)

    loop.commit_together = commit_apart
