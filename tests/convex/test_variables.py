"""`.env.local`, and the deployment that a key names. A hosted URL is only ever computed."""

import pytest

from carpool.migrations import ConvexDeployment, SetupError
from carpool.migrations._kinds.convex.address import Address
from tests.convex.deployments import KEY, SECRET
from tests.convex.test_key import report

PROD = "prod:happy-otter-123|secret"
HOSTED = "https://happy-otter-123.convex.cloud"
IN_EUROPE = "https://happy-otter-123.eu-west-1.convex.cloud"
OTHER = "https://tall-tiger-4.convex.cloud"
LOCAL = "http://127.0.0.1:3210"


@pytest.mark.parametrize(
    ("environment", "file", "url"),
    [
        ({"CONVEX_DEPLOY_KEY": PROD}, "", HOSTED),
        ({"CONVEX_DEPLOYMENT_TOKEN": PROD}, "", HOSTED),
        ({}, "CONVEX_DEPLOY_KEY=preview:happy-otter-123|secret", HOSTED),
        ({}, "CONVEX_DEPLOY_KEY=happy-otter-123|secret", HOSTED),
        ({"CONVEX_DEPLOY_KEY": PROD}, "CONVEX_DEPLOY_KEY=dev:tall-tiger-4|secret", HOSTED),
        # The files describe another deployment than the key's.
        ({"CONVEX_DEPLOY_KEY": PROD}, f"CONVEX_URL={OTHER}", HOSTED),
        ({"CONVEX_DEPLOY_KEY": PROD}, f"CONVEX_DEPLOYMENT=local:mine\nCONVEX_URL={LOCAL}", HOSTED),
        ({"CONVEX_DEPLOY_KEY": PROD}, f"CONVEX_SELF_HOSTED_URL={LOCAL}", HOSTED),
        # They know what the key does not.
        ({"CONVEX_DEPLOY_KEY": PROD}, f"VITE_CONVEX_URL={IN_EUROPE}", IN_EUROPE),
        ({"CONVEX_DEPLOY_KEY": PROD}, "CONVEX_URL=https://api.example", "https://api.example"),
        ({"CONVEX_DEPLOY_KEY": PROD, "CONVEX_URL": LOCAL}, f"CONVEX_URL={HOSTED}", LOCAL),
        ({"CONVEX_DEPLOY_KEY": "<ignore_deploy_key>"}, f"CONVEX_SELF_HOSTED_URL={LOCAL}", LOCAL),
        ({}, f"CONVEX_SELF_HOSTED_URL={LOCAL}\nVITE_CONVEX_URL={OTHER}", LOCAL),
    ],
)
def test_which_deployment(monkeypatch, tmp_path, environment, file, url):
    for variable, value in environment.items():
        monkeypatch.setenv(variable, value)
    (tmp_path / ".env.local").write_text(file)

    assert ConvexDeployment().url == url


def test_a_self_hosted_key_is_not_for_a_hosted_deployment(monkeypatch, tmp_path):
    monkeypatch.setenv("CONVEX_SELF_HOSTED_ADMIN_KEY", KEY)
    (tmp_path / ".env.local").write_text(f"CONVEX_DEPLOY_KEY={PROD}")

    assert Address(None, None).key().source == "CONVEX_DEPLOY_KEY of .env.local"


def test_a_key_that_is_passed_names_its_deployment_too():
    assert ConvexDeployment(key=PROD).url == HOSTED


@pytest.mark.parametrize(
    "key", ["project:team:app-1|secret", "preview:team:app-1|secret", "prod:a.example/-1|x", "x"]
)
def test_a_key_that_names_no_deployment(key):
    with pytest.raises(SetupError, match="the key of one deployment"):
        _ = ConvexDeployment(key=key).url


@pytest.mark.parametrize(
    "text",
    [
        "CONVEX_URL={url}\nCONVEX_DEPLOY_KEY={key}\n",
        "\ufeffCONVEX_URL={url} # team: mine\r\n\r\nexport CONVEX_DEPLOY_KEY = '{key}'\r\n",
        'CONVEX_DEPLOY_KEY=x\nCONVEX_SELF_HOSTED_URL="{url}/"\nCONVEX_SELF_HOSTED_ADMIN_KEY={key}',
    ],
)
@pytest.mark.parametrize("file", [".env.local", ".env"])
def test_a_file_is_enough(deployment, tmp_path, file, text):
    (tmp_path / ".env").write_text("CONVEX_DEPLOY_KEY=overridden\n")
    (tmp_path / file).write_bytes(text.format(url=deployment.url, key=KEY).encode())

    assert ConvexDeployment().started_sync() == []


def test_a_refused_key_is_named_with_its_file(deployment, tmp_path):
    (tmp_path / ".env").mkdir()
    (tmp_path / ".env.local").write_text(f"CONVEX_DEPLOY_KEY=x{KEY}")

    with pytest.raises(SetupError, match=r"CONVEX_DEPLOY_KEY of \.env\.local") as caught:
        ConvexDeployment(deployment.url).started_sync()

    assert SECRET not in report(caught.value)


@pytest.mark.parametrize(("encoding", "message"), [("utf-16", "not UTF-8"), ("utf-8", "Set CONV")])
def test_no_error_holds_the_files_content(tmp_path, encoding, message):
    (tmp_path / ".env.local").write_text(f"CONVEX_DEPLOY_KEY={KEY}", encoding)

    with pytest.raises(SetupError, match=message) as caught:
        _ = ConvexDeployment().url

    assert SECRET not in report(caught.value)
