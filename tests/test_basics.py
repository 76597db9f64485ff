"""Durations, errors, and what `import carpool` gives and costs."""

import builtins
import importlib
import math
import pickle
import subprocess
import sys
from datetime import timedelta
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest

import carpool
from carpool._core.durations import to_seconds
from carpool.resilience import Retry


@pytest.mark.parametrize(
    ("duration", "seconds"),
    [
        *((half, 0.5) for half in (0.5, Decimal("0.5"), Fraction(1, 2), np.float32(0.5))),
        *((half, 0.5) for half in (timedelta(milliseconds=500), "500ms", ".5s", "5e2 ms")),
        *((text, 120) for text in ("2m", "2 min", " 2 Minutes\n", "+2M", "1m60s", "1 m 60 sec")),
        ("1 h", 3600),
        ("1\N{NO-BREAK SPACE}h", 3600),
        ("250\N{MICRO SIGN}s", 0.00025),
        ("1.5s", 1.5),
        ("2d", 172_800),
        ("0ms", 0),
        (np.int64(3), 3),
        (math.inf, math.inf),
    ],
)
def test_durations(duration, seconds):
    assert to_seconds(duration, "wait") == seconds


@pytest.mark.parametrize(
    ("duration", "why"),
    [
        (-1, "zero or more"),
        (timedelta(seconds=-1), "zero or more"),
        (math.nan, "zero or more"),
        (10**400, "too large"),
        ("-5ms", "negative"),
        ("5", "needs a unit"),
        ("1m30", "needs a unit"),
        ("1,5s", "comma"),
        ("5 fortnights", "'fortnights' is unknown"),
        ("", "number"),
        ("nan s", "number"),
        ("1" * 10**6, "longer than 100"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_duration_names_the_argument_and_the_cause(duration, why):
    with pytest.raises(ValueError, match=f"^wait.*{why}"):
        to_seconds(duration, "wait")


@pytest.mark.parametrize("duration", [None, True, b"5ms", [5]])
def test_a_duration_of_the_wrong_type(duration):
    with pytest.raises(TypeError, match=r"^wait"):
        to_seconds(duration, "wait")


ARGUMENTS = {
    "MissingResultError": [("a", 1)],
    "CircuitOpenError": ["open", 1.5],
    "RateLimitRejectedError": ["spent", 2.5],
    "MigrationFailedError": ["failed", "a status", 7],
    "MigrationIncompleteError": ["stopped", ["a status"]],
}


@pytest.mark.parametrize("name", [name for name in carpool.__all__ if name.endswith("Error")])
def test_errors_are_built_ins_too_and_survive_pickling(name):
    error = getattr(carpool, name)(*ARGUMENTS.get(name, ["text"]))
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))
    assert isinstance(error, carpool.CarpoolError)
    built_ins = {kind for kind in type(error).__mro__ if hasattr(builtins, kind.__name__)}
    assert built_ins > set(Exception.__mro__) or name == "CarpoolError"


def test_an_async_callable_object_is_no_predicate():
    class Check:
        async def __call__(self, error):
            return False

    with pytest.raises(TypeError, match="on must be a plain function"):
        Retry(on=Check())


def test_importing_carpool_loads_no_other_package():
    source = (
        "import sys, asyncio; old = {*sys.modules}; import carpool; print(*{*sys.modules} - old)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", source], text=True).split()
    assert {name.split(".")[0] for name in loaded} - sys.stdlib_module_names == {"carpool"}


PUBLIC = """carpool carpool.resilience carpool.migrations carpool.testing carpool.cli
    carpool.compat.aiodataloader carpool.compat.strawberry carpool.contrib.alembic
    carpool.contrib.django carpool.contrib.httpx carpool.contrib.otel carpool.contrib.redis"""


@pytest.mark.parametrize("module", PUBLIC.split())
def test_exported_names(module):
    """What a public module defines is either listed or private. tests/released/ has the lists."""
    exported = importlib.import_module(module)
    assert all(hasattr(exported, name) for name in exported.__all__)
    defined = {
        name
        for name, value in vars(exported).items()
        if getattr(value, "__module__", None) == module and not name.startswith("_")
    }
    assert defined <= set(exported.__all__)
