"""The key goes to the deployment, and nowhere else."""

import logging
import pickle
import traceback

import cloudpickle
import pytest

from carpool.migrations import ConvexDeployment, MigrationFailedError, Migrations, SetupError
from tests.convex.deployments import KEY, NAME, SECRET, refusal, thrown


def report(error):
    """What an error tracker collects: every chained error, and the locals of the library."""
    parts = []
    while error is not None:
        parts += [repr(error), str(error), repr(vars(error))]
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if not frame.f_globals["__name__"].startswith("tests."):
                parts.append(repr(frame.f_locals))
        error = error.__cause__ or error.__context__
    return "\n".join(parts)


@pytest.mark.parametrize(
    "fault",
    [
        refusal(401, "BadAdminKey", f"{KEY} is invalid"),
        refusal(400, "HeaderParseFailure", f"Failed to parse header {'x' * 250} {KEY}"),
        refusal(500, "InternalServerError", SECRET),
        thrown(f"Uncaught Error: {KEY}"),
        thrown(data=f"Too many bytes read with {SECRET}"),
        thrown(data={"key": KEY}),
        {"action": "drop"},
    ],
    ids=range(7),
)
@pytest.mark.parametrize("path", ["carpool:version", "carpool:status", "carpool:batch"])
def test_no_failure_shows_it(deployment, database, caplog, path, fault):
    caplog.set_level(logging.DEBUG)
    deployment.inject(fault | {"path": path, "lasting": True})
    migrations = deployment.migrations(database, initial_batch_size=1)

    with pytest.raises((SetupError, MigrationFailedError)) as caught:
        migrations.run_sync()

    stored = b"".join(file.read_bytes() for file in database.parent.glob("*.db*"))
    assert SECRET[:12] not in report(caught.value) + caplog.text + stored.decode("latin-1")


def test_no_repr_and_no_pickle_holds_it():
    migrations = Migrations()
    definition = migrations.convex(NAME, url="http://127.0.0.1:1", key=KEY)

    for holder in migrations, definition, ConvexDeployment(key=KEY):
        assert SECRET not in repr(holder) + repr(vars(holder))
        for dumps in pickle.dumps, cloudpickle.dumps:
            with pytest.raises(TypeError, match="key cannot be pickled") as caught:
                dumps(holder)
            assert SECRET not in report(caught.value)


@pytest.mark.parametrize(
    "arguments",
    [
        {"name": KEY},
        {"url": KEY},
        {"url": f"https://me:{SECRET}@otter.example"},
        {"url": f"https://otter.example/?adminKey={KEY}"},
        {"key": KEY.encode()},
        {"key": f"{KEY}\nx"},
        {"key": f"{KEY}é"},
        {"key": f"Convex {KEY}"},
    ],
    ids=range(8),
)
def test_a_misplaced_or_mangled_key_is_not_quoted(arguments):
    with pytest.raises((TypeError, SetupError)) as caught:
        Migrations().convex(**{"name": NAME} | arguments)

    assert SECRET not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("status", [301, 302, 307, 308])
@pytest.mark.parametrize("path", ["carpool:version", "carpool:batch"])
def test_a_redirect_is_not_followed(deploy, database, status, path):
    deployment, elsewhere = deploy(), deploy()
    headers = {"location": f"{elsewhere.url}/api/query"}
    deployment.inject({"path": path, "answer": {"status": status, "headers": headers}})

    with pytest.raises((SetupError, MigrationFailedError), match="redirect"):
        deployment.migrations(database).run_sync()

    assert elsewhere.control("log")["received"] == 0
