"""Deployments on loopback: the real component under convex-test, behind Convex's HTTP API."""

import contextlib
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx

from carpool.migrations import Migrations
from carpool.resilience import Retry
from tests.servers import missing

HERE = Path(__file__).parent
SECRET = "c2VjcmV0LW9mLXRoZS10ZXN0cw=="
# It names no hosted deployment, so no URL can be derived from it.
KEY = f"loopback|{SECRET}"
NAME = "migrations:addPriority"
BATCH = "carpool:batch"
QUICK_RETRY = Retry(max_retries=20, delay="1ms", max_delay="5ms")


class Server:
    def __init__(self, project, url, http):
        self.project, self._url, self._http = project, url, http

    @contextlib.contextmanager
    def deployment(self, *, limits=None, redact=False, without=None, **more):
        """An empty one. `limits` lowers Convex's, and `without` is a module to leave out."""
        options = {"key": KEY, "limits": limits, "redact": redact, "without": without} | more
        url = self._http.post(self._url, json=options).raise_for_status().json()["url"]
        deployment = Deployment(url, self._http)
        try:
            yield deployment
        finally:
            deployment.control("close")


@contextlib.contextmanager
def server():
    """Serves the functions in app/, with the helper that `carpool convex init` writes."""
    node = shutil.which("node")
    if node is None or not (HERE / "node_modules/convex-test").is_dir():
        missing("convex-test", "install Node.js, and run `npm ci` in tests/convex")
    with tempfile.TemporaryDirectory() as folder:
        project = Path(shutil.copytree(HERE / "app", Path(folder, "app")))
        (project / "node_modules").symlink_to(HERE / "node_modules", target_is_directory=True)
        init = [sys.executable, "-m", "carpool", "convex", "init"]
        subprocess.run(init, cwd=project, check=True, stdout=subprocess.DEVNULL)
        command = [node, HERE / "server/main.mjs", project]
        with (
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process,
            httpx.Client(timeout=None, trust_env=False) as http,
        ):
            url = process.stdout.readline().decode().strip()
            assert url.startswith("http://127.0.0.1:"), "the server did not start"
            yield Server(project, url, http)


class Deployment:
    def __init__(self, url, http):
        self.url, self._http = url, http

    def control(self, command, **body):
        response = self._http.post(f"{self.url}/test/{command}", json=body)
        assert response.status_code == 200, response.text
        return response.json()["value"]

    def call(self, path, **args):
        """Run a function of the tests' own, free of limits and faults."""
        return self.control("call", path=path, args=args)

    def post(self, path, *, kind="mutation", key=KEY, **args):
        """Call a function as any client would, and return the answer's body."""
        headers = {"Authorization": f"Convex {key}"} if key else {}
        body = {"path": path, "args": args, "format": "convex_encoded_json"}
        return self._http.post(f"{self.url}/api/{kind}", json=body, headers=headers).json()

    def command(self, function, **args):
        """As `npx convex run carpool:FUNCTION` does. Returns its value."""
        kind = "query" if function == "status" else "mutation"
        answer = self.post(f"carpool:{function}", kind=kind, **args)
        assert answer["status"] == "success", answer
        return answer["value"]

    def advance(self, seconds=24 * 3600, *, batches=None):
        """Move its clock on, but only until an action has sent this many more `batches`."""
        self.control("advance", seconds=seconds, batches=batches)
        return self

    def finish(self, *names, **args):
        """Run migrations inside the deployment to their end. Returns the status of the first."""
        names = names or [NAME]
        self.command("run", names=names, **args)
        assert self.advance().scheduled() == []
        return self.command("status", name=names[0])

    def scheduled(self):
        return self.call("testing:scheduled")

    def busiest_second(self):
        """The most that committed batches wrote in any one second."""
        writes = [
            (each["at"], each["value"]["metrics"]["writeRate"]["used"])
            for each in self.requests(BATCH)
            if each.get("value", {}).get("scanned")
        ]
        return max(sum(n for at, n in writes if 0 <= end - at < 1) for end, _ in writes)

    def seed(self, count, *, size=10, status="pending"):
        self.call("testing:seed", count=count, bytes=size, status=status)
        return self

    def visits(self):
        """How many jobs have been changed how often."""
        return dict(self.call("testing:visits"))

    def record(self, name=NAME):
        """What the component's own `getStatus` says, or None."""
        return next((each for each in self.call("testing:statuses") if each["name"] == name), None)

    def inject(self, *faults):
        """Replace the faults to come, which deployment.mjs describes. By default, of batches."""
        self.control("faults", faults=[{"path": BATCH} | fault for fault in faults])

    def requests(self, path=None):
        return [each for each in self.control("log")["requests"] if path in (None, each["path"])]

    def sizes(self):
        return [each["args"]["batchSize"] for each in self.requests(BATCH)]

    def migrations(self, database, name=NAME, **options):
        """A series of this one migration, with its lease and history in `database`."""
        database.touch()
        migrations = Migrations(database, reconnect=QUICK_RETRY)
        migrations.convex(name, **{"url": self.url, "key": KEY} | options)
        return migrations


def refusal(status, code, message="Try again later"):
    """A fault: the backend answers in place of the function."""
    return {"answer": {"status": status, "body": {"code": code, "message": message}}}


def thrown(text=None, *, data=None, status=200):
    """A fault: the function fails. With no `text`, the error is redacted."""
    message = "[Request ID: 0123456789abcdef] Server Error" + (f"\n{text}\n" if text else "")
    body = {"status": "error", "errorMessage": message} | ({"errorData": data} if data else {})
    return {"answer": {"status": status, "body": body}}


CONFLICT = refusal(
    503,
    "OptimisticConcurrencyControlFailure",
    'Documents read from or written to the "jobs" table changed while this mutation was being run',
)
TIMEOUT = thrown("Function execution timed out (maximum duration: 1s)")
SYSTEM_TIMEOUT = refusal(
    400, "SystemTimeoutError", "Your request timed out performing too many system operations."
)
TOO_MANY_WRITES = refusal(429, "TooManyWrites", "Too many writes per second.")
REDACTED = thrown()
