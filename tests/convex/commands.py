"""`carpool convex run`, in a process of its own."""

import contextlib
import os
import subprocess
import sys

from tests.convex.deployments import BATCH, KEY, NAME
from tests.servers import wait_until


def pointing_at(deployment):
    return {"CONVEX_URL": deployment.url, "CONVEX_DEPLOY_KEY": KEY} if deployment else {}


@contextlib.contextmanager
def running(deployment, *arguments, batches=1, **variables):
    """A run, once the deployment has dealt with this many more batches. Killed on leaving."""

    def dealt_with():
        assert process.poll() is None, process.communicate()
        requests = deployment.requests(BATCH)
        return len(requests) >= expected and requests[expected - 1]["ran"]

    expected = len(deployment.requests(BATCH)) + batches
    with subprocess.Popen(
        [sys.executable, "-m", "carpool", "convex", "run", NAME, *arguments],
        env=os.environ | pointing_at(deployment) | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        try:
            wait_until(dealt_with, "the run's batches")
            yield process
        finally:
            process.kill()
