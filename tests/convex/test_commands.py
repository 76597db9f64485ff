"""`carpool convex init`, `run` and `status`."""

import hashlib
import json
import signal
from importlib import resources

import pytest

from carpool.cli import execute
from tests.convex.commands import pointing_at, running
from tests.convex.deployments import KEY, NAME, SECRET


@pytest.fixture
def carpool(monkeypatch, capfd, tmp_path):
    """Gives a command's exit status, output and errors, which never hold the key."""

    def command(deployment, *arguments, **variables):
        with monkeypatch.context() as patch:
            patch.chdir(tmp_path)
            for variable, value in (pointing_at(deployment) | variables).items():
                patch.setenv(variable, value)
            code = execute(["convex", *arguments])
        out, errors = capfd.readouterr()
        assert SECRET not in out + errors
        assert "Traceback" not in errors
        return code, out, errors

    return command


def test_init_writes_once_and_keeps_edits(carpool, tmp_path):
    (tmp_path / "convex").mkdir()
    helper = tmp_path / "convex/carpool.ts"

    code, out, _ = carpool(None, "init")
    assert (code, "npx convex deploy" in out) == (0, True)
    written = helper.read_bytes()

    helper.write_bytes(written.replace(b"\n", b"\r\n"))
    code, out, _ = carpool(None, "init")
    assert (code, "up to date" in out) == (0, True)

    helper.write_bytes(written + b"// mine\n")
    code, _, errors = carpool(None, "init")
    assert (code, "has been edited" in errors) == (2, True)
    assert helper.read_bytes() == written + b"// mine\n"


def test_init_accepts_a_copy_from_the_repository(carpool, tmp_path):
    (tmp_path / "convex").mkdir()
    source = resources.files("carpool.cli._convex") / "carpool.ts"
    (tmp_path / "convex/carpool.ts").write_bytes(source.read_bytes())

    code, out, _ = carpool(None, "init")

    assert (code, "up to date" in out) == (0, True)


def test_init_upgrades_an_unedited_file_in_the_configured_folder(carpool, tmp_path):
    (tmp_path / "convex.json").write_text('{"functions": "src/convex/"}')
    (tmp_path / "src/convex").mkdir(parents=True)
    helper, older = tmp_path / "src/convex/carpool.ts", "const VERSION = 0;\n"
    checksum = hashlib.sha256(older.encode()).hexdigest()[:16]
    helper.write_text(f"// Written by `carpool convex init` (checksum {checksum}).\n{older}")

    assert carpool(None, "init")[0] == 0

    assert "const VERSION = 2;" in helper.read_text()


@pytest.mark.parametrize(("config", "message"), [("{}", "root of a Convex project"), ("[", "JSON")])
def test_init_outside_a_project(carpool, tmp_path, config, message):
    (tmp_path / "convex.json").write_text(config)

    code, _, errors = carpool(None, "init")

    assert (code, message in errors) == (2, True)
    assert [path.name for path in tmp_path.iterdir()] == ["convex.json"]


def test_from_a_dry_run_to_done(carpool, deployment, tmp_path):
    deployment.seed(250)
    assert carpool(deployment, "status")[:2] == (
        0,
        f"No migration has started on {deployment.url}.\n",
    )

    code, out, _ = carpool(deployment, "run", NAME, "--dry-run")
    assert (code, "100 rows scanned\n" in out, deployment.visits()) == (0, True, {0: 250})
    assert "priority: 1" in out
    assert carpool(deployment, "status", NAME, "--check")[0] == 3

    code, out, _ = carpool(deployment, "run", "internal.migrations.addPriority", "ranged:openJobs")
    assert (code, f"{NAME}: done, 250 rows scanned, in" in out) == (0, True)
    assert out.startswith(f"{NAME}: the deployment is {deployment.url}\n")
    assert carpool(deployment, "run", NAME)[:2] == (0, f"{NAME}: already done\n")
    assert carpool(deployment, "status", NAME, "--check")[0] == 0
    assert deployment.visits() == {2: 250}

    _, out, _ = carpool(None, "status", "--json", "--url", deployment.url, CONVEX_DEPLOY_KEY=KEY)
    listed = [(each["name"], each["state"], each["processed"]) for each in json.loads(out)]
    assert listed == [(NAME, "done", 250), ("ranged:openJobs", "done", 250)]
    files = [path for path in (tmp_path / "home").rglob("*") if path.is_file()]
    assert files
    assert not any(SECRET.encode() in path.read_bytes() for path in files)


def test_flags_of_run(carpool, deployment):
    deployment.seed(30)
    slowly = "--fixed-batch-size", "10", "--pause", "1h", "--max-time", "1"
    assert carpool(deployment, "run", NAME, *slowly)[0] == 3
    before = deployment.visits()

    code, out, _ = carpool(deployment, "run", NAME, "--reset", "--fixed-batch-size", "7", "--json")

    assert (code, json.loads(out)[0]["batches"]) == (0, 5)
    assert deployment.visits() == {visits + 1: jobs for visits, jobs in before.items()}


@pytest.mark.parametrize(
    ("arguments", "variables", "status", "message"),
    [
        (["run", NAME], {"CONVEX_DEPLOY_KEY": f"x{KEY}"}, 1, "key in CONVEX_DEPLOY_KEY"),
        (["status"], {"CONVEX_DEPLOY_KEY": f"x{KEY}"}, 1, "key in CONVEX_DEPLOY_KEY"),
        (["run", "addPriority"], {}, 2, "there is no function addPriority"),
        (["run", NAME], {"CONVEX_URL": "", "CONVEX_DEPLOY_KEY": ""}, 2, "Set CONVEX_URL"),
        (["run", NAME, "--url", KEY], {}, 2, "must be a deployment's URL"),
        (["run", KEY], {}, 2, "its file and its export"),
        (["run", NAME, f"--key={KEY}"], {}, 2, "No such option"),
        (["status", "--check"], {}, 2, "needs the names"),
        (["run", NAME], {}, 1, "this job has no owner"),
    ],
    ids=range(9),
)
def test_what_stops_a_command(carpool, deployment, arguments, variables, status, message):
    code, _, errors = carpool(deployment.seed(1, status="broken"), *arguments, **variables)

    assert (code, message in errors) == (status, True), errors


def test_a_missing_helper(carpool, deploy):
    code, _, errors = carpool(deploy(without="carpool"), "run", NAME)

    assert (code, "carpool convex init" in errors) == (2, True)


def test_a_run_of_the_component_is_not_finished(carpool, deployment):
    deployment.seed(150).post(NAME)

    code, _, errors = carpool(deployment, "run", NAME)

    assert (code, "carpool:cancel" in errors) == (3, True)


@pytest.mark.posix
def test_sigterm_stops_between_batches(carpool, deployment):
    with running(deployment.seed(30), "--fixed-batch-size", "10", "--pause", "1h") as process:
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 3

    (status,) = json.loads(carpool(deployment, "status", "--json")[1])
    assert (status["state"], status["processed"]) == ("cancelled", 10)


def test_kill_between_a_commit_and_its_answer(carpool, deployment):
    deployment.seed(50).inject({}, {"action": "hang"})
    with running(deployment, "--fixed-batch-size", "10", batches=2):
        pass

    code, out, _ = carpool(deployment, "run", NAME, "--json")

    assert (code, json.loads(out)[0]["processed"], deployment.visits()) == (0, 50, {1: 50})
