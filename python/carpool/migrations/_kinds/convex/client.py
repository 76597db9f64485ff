"""Calls to the functions that `carpool convex init` writes."""

from typing import Any, Literal

from carpool.migrations._kinds.convex.address import Address
from carpool.migrations._kinds.convex.answers import (
    Answer,
    FunctionError,
    NoSuchFunction,
    Redacted,
    Unavailable,
    named,
    read_answer,
)
from carpool.migrations._model.errors import (
    SetupError,
    UnknownNameError,
    UnreachableError,
    missing_extra,
)

HELPER_VERSION = 2

_CONNECT_SECONDS = 10
# Convex gives a mutation about 16 s, and after conflicts runs it up to five times.
_ANSWER_SECONDS = 120


class Client:
    """A connection to one deployment. Its first call checks the helper's version."""

    def __init__(self, address: Address) -> None:
        try:
            import httpx
        except ImportError as error:
            raise missing_extra("convex", "Convex") from error
        self.url, self._key = address.url(), address.key()
        self._http = httpx.AsyncClient(
            headers={"Authorization": self._key.authorization},
            timeout=httpx.Timeout(_ANSWER_SECONDS, connect=_CONNECT_SECONDS),
            follow_redirects=False,
        )
        self._limits: dict[str, float] | None = None

    async def close(self) -> None:
        await self._http.aclose()

    async def limits(self) -> dict[str, float]:
        """What one transaction of this deployment may use."""
        if self._limits is None:
            pairs = named((await self._version())["metrics"])
            self._limits = {name: pair["used"] + pair["remaining"] for name, pair in pairs.items()}
        return self._limits

    async def started(self) -> list[str]:
        return [status["name"] for status in await self._status({})]

    async def status(self, name: str) -> dict[str, Any]:
        return dict(await self._status({"name": name}))

    async def batch(self, args: dict[str, Any]) -> dict[str, Any]:
        try:
            return dict((await self._call("mutation", "batch", args)).value)
        except NoSuchFunction:
            raise self._no_helper() from None
        except FunctionError as error:
            if isinstance(error.data, dict) and "dryRun" in error.data:
                return dict(error.data["dryRun"])
            raise

    async def preview(self, args: dict[str, Any]) -> list[str]:
        """What the component logs in a dry run of this batch, which is examples of its changes."""
        return (await self._call("mutation", "preview", args)).log_lines

    async def _version(self) -> dict[str, Any]:
        try:
            answer, _ = await self._call("query", "version", {})
        except NoSuchFunction:
            raise self._no_helper() from None
        except Redacted as error:
            raise self._no_helper(f" If it is deployed, see the logs: {error}.") from None
        except FunctionError as error:
            raise SetupError(f"carpool:version failed on {self.url}: {error}") from None
        version = answer.get("version") if isinstance(answer, dict) else None
        if version != HELPER_VERSION:
            newer = isinstance(version, int | float) and version > HELPER_VERSION
            advice = "Upgrade carpool." if newer else "Run `carpool convex init`, and deploy."
            raise SetupError(f"the carpool.ts on {self.url} is of another release. {advice}")
        return dict(answer)

    def _no_helper(self, more: str = "") -> SetupError:
        return SetupError(
            f"{self.url} does not have carpool's functions. Run `carpool convex init` in the "
            f"project, and deploy.{more}"
        )

    async def _status(self, args: dict[str, Any]) -> Any:
        await self.limits()
        try:
            return (await self._call("query", "status", args)).value
        except (FunctionError, Redacted) as error:
            if str(error).startswith("There is no function"):
                advice = str(error).partition(". ")[2]
                missing = f"there is no function {args['name']} on {self.url}. {advice}"
                raise UnknownNameError(missing) from None
            raise SetupError(f"carpool:status failed on {self.url}: {error}") from None

    async def _call(
        self, kind: Literal["query", "mutation"], function: str, args: dict[str, Any]
    ) -> Answer:
        import httpx

        body = {"path": f"carpool:{function}", "args": args, "format": "convex_encoded_json"}
        try:
            response = await self._http.post(f"{self.url}/api/{kind}", json=body)
        except httpx.RequestError as error:
            reason = self._key.hide(str(error).rstrip(".") or type(error).__name__)
            never_reached = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
        else:
            content = self._key.hide(response.text)
            return read_answer(response.status_code, content, self.url, self._key.source)
        # Raised out here, so as not to carry httpx's error, whose request holds the key.
        if never_reached and self._limits is None:
            raise UnreachableError(f"cannot connect to {self.url}: {reason}. Check the URL.")
        raise Unavailable(f"no answer from {self.url}: {reason}")
