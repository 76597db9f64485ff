"""`carpool plot`: a migration's batch size, and each metric's share of its limit."""

import errno
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import numpy.typing as npt

from carpool.cli._terminal import needs_extra, printable
from carpool.migrations import Limits, SetupError

# A rolled-back attempt can be far over a limit, which would flatten everything else.
_HIGHEST_SHARE = 1.25


def draw(name: str, history: npt.NDArray[np.void], limits: Mapping[str, float], path: Path) -> None:
    with needs_extra("plot", "carpool plot"):
        from matplotlib import rc_context, ticker
        from matplotlib.figure import Figure
    if not len(history):
        raise SetupError(f"{name} has run no batch, so there is nothing to plot")
    attempts, failed = np.arange(1, len(history) + 1), history["outcome"] != "committed"
    line = {"marker": "o" if len(history) <= 100 else "", "markersize": 3, "linewidth": 1.2}
    with rc_context({"text.parse_math": False, "legend.frameon": False}):
        figure = Figure((9, 6), layout="constrained")
        sizes, shares = figure.subplots(2, sharex=True)
        figure.suptitle(printable(name), fontweight="bold")

        sizes.plot(attempts, history["size"], label="batch size", **line)
        sizes.plot(attempts[~failed], history["rows"][~failed], ".", label="rows committed")
        if failed.any():
            sizes.plot(attempts[failed], history["size"][failed], "rx", label="rolled back")
        sizes.set(ylabel="rows", yscale="log")
        sizes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        sizes.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,.7g}"))
        sizes.yaxis.set_minor_formatter(ticker.NullFormatter())

        for metric, limit in limits.items():
            share = np.minimum(_usage(history, metric) / limit, _HIGHEST_SHARE)
            label = f"{printable(metric)} ({Limits.format(metric, limit)})"
            shares.plot(attempts, share, label=label, **line)
        shares.axhline(1, color="black", linestyle="--", linewidth=0.8, label="limit")
        shares.set(xlabel="attempt", ylabel="share of limit", ylim=(0, _HIGHEST_SHARE + 0.02))
        shares.yaxis.set_major_formatter(ticker.PercentFormatter(1))
        shares.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))

        for panel in sizes, shares:
            panel.grid(alpha=0.3)
            panel.legend(loc="upper left", bbox_to_anchor=(1, 1))
        try:
            figure.savefig(path, dpi=110, format=path.suffix.removeprefix(".") or "png")
        except (OSError, ValueError) as error:
            kind = OSError if getattr(error, "errno", None) == errno.ENOSPC else SetupError
            raise kind(f"cannot write {path}: {error}") from None


def _usage(history: npt.NDArray[np.void], metric: str) -> npt.NDArray[np.float64]:
    """A metric whose name clashes with one of the history's own fields has a prefix."""
    prefixed = f"usage_{metric}"
    return history[prefixed if prefixed in (history.dtype.names or ()) else metric]
