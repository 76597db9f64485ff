"""The sizes of a backfill's batches, as coordinates for the template's SVG."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

# The plot's part of the picture, as the template has it.
_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 790, 10, 170


@dataclass(frozen=True)
class Mark:
    x: str
    y: str
    label: str


@dataclass(frozen=True)
class Chart:
    """Its numbers are text, which no locale turns into `1,5`."""

    line: str
    last: Mark
    failures: list[Mark]
    ticks: list[Mark]


def chart_of(history: npt.NDArray[np.void]) -> Chart | None:
    if not len(history):
        return None
    sizes, outcomes = history["size"].tolist(), history["outcome"].tolist()
    top = max(*sizes, 1)

    def mark(at: int, size: float, label: str) -> Mark:
        x = _LEFT + (_RIGHT - _LEFT) * at / max(len(sizes) - 1, 1)
        return Mark(f"{x:.1f}", f"{_BOTTOM - (_BOTTOM - _TOP) * size / top:.1f}", label)

    marks = [mark(at, size, f"{size:,} rows: {outcomes[at]}") for at, size in enumerate(sizes)]
    return Chart(
        line=" ".join(f"{each.x},{each.y}" for each in marks),
        last=marks[-1],
        failures=[each for each, how in zip(marks, outcomes, strict=True) if how != "committed"],
        ticks=[mark(0, size, f"{size:,}") for size in sorted({0, top // 2, top})],
    )
