"""Two ways to break a runner, which the checker must catch. Each is called in the runner."""

import time

from carpool.migrations._engine import checkpoints, lease, loop
from carpool.migrations._engine.database import transaction


async def _nothing(*_):
    pass


def token_check_off():
    lease.Lease.owns = lambda self, token: True
    checkpoints.fence = lambda lease, checkpoint: {}
    # The history's key is the checkpoint's version, so it too would stop a stale runner.
    checkpoints.CheckpointWriter.add_history = _nothing


def checkpoint_after_commit():
    async def commit_apart(store, mode, time_limit, apply, save):
        async with transaction(store, mode, time_limit):
            result = await apply()
        time.sleep(0.02)  # so that a short campaign is enough to strike here
        async with transaction(store, mode, time_limit):
            return await save(result)

    loop.commit_together = commit_apart
