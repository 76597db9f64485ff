"""Tables with skewed document sizes, and what a batch of their documents costs."""

from typing import NamedTuple

import numpy as np

KB, MIB = 1000, 2**20
LIMITS = {"bytes": 16 * MIB, "rows": 32_000, "time": 1.0}
DOCUMENTS = 500_000


class Trace(NamedTuple):
    """The bytes and rows that each document reads, and the seconds that any batch takes."""

    bytes: np.ndarray
    rows: np.ndarray
    latency: float

    @property
    def costs(self):
        seconds = self.rows * 20e-6 + self.bytes / 100e6
        return {"bytes": self.bytes, "rows": self.rows, "time": seconds}

    @property
    def overhead(self):
        return {"time": self.latency}


def trace(name, seed=0, documents=DOCUMENTS):
    """The trace of that name in `SHAPES`. A shorter one keeps the clusters at their full length."""
    return SHAPES[name](np.random.default_rng(seed), documents)


def _single_rows(sizes, latency=0.02):
    return Trace(np.clip(sizes, 1, MIB).astype(np.int64), np.ones(len(sizes), np.int64), latency)


def _lognormal(rng, n, median, sigma):
    return rng.lognormal(np.log(median), sigma, n)


def _with_runs(rng, n, starts):
    sizes = _lognormal(rng, n, 1000, 0.5)
    for start in starts:
        run = sizes[start : start + 1000]
        run[:] = rng.uniform(200 * KB, 600 * KB, len(run))
    return _single_rows(sizes)


def _fan_out(rng, n):
    rows = np.minimum(rng.zipf(1.8, n), 5000)
    sizes = np.minimum(rows * _lognormal(rng, n, 500, 0.3), 4 * MIB)
    return Trace(sizes.astype(np.int64), rows, 0.02)


SHAPES = {
    "uniform": lambda rng, n: _single_rows(_lognormal(rng, n, 1000, 0.1)),
    "lognormal": lambda rng, n: _single_rows(_lognormal(rng, n, 2000, 1.5)),
    "pareto": lambda rng, n: _single_rows(1000 * (1 + rng.pareto(1.1, n))),
    "clusters": lambda rng, n: _with_runs(rng, n, 1000 * rng.choice(n // 1000, 5, replace=False)),
    "early cluster": lambda rng, n: _with_runs(rng, n, [n // 25]),
    "ramp": lambda rng, n: _single_rows(_lognormal(rng, n, 500, 0.5) * np.linspace(1, 60, n)),
    "fan-out": _fan_out,
    "slow link": lambda rng, n: _single_rows(_lognormal(rng, n, 1000, 0.1), latency=0.55),
}
