"""A run's results as Markdown tables."""

TIMES = "\N{MULTIPLICATION SIGN}"
_VERDICTS = {True: "met", False: "**missed**", None: ""}
_CLOCKS = {"cpu": "CPU", "wall": "wall"}


def markdown(results):
    sections = {}
    for title, races in grouped(results.races, "table").items():
        sections[title] = [_table([row for race in races for row in _race_rows(race)])]
    for title, rows in grouped(results.figures, "table").items():
        sections.setdefault(title, []).append(_table([_figures_row(row) for row in rows]))
    return "\n\n".join(f"### {title}\n\n" + "\n\n".join(parts) for title, parts in sections.items())


def grouped(records, attribute):
    groups = {}
    for record in records:
        groups.setdefault(getattr(record, attribute), []).append(record)
    return groups


def number(value):
    """Three significant digits, but every digit before the point."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def duration(seconds):
    for unit, size in ("s", 1), ("ms", 1e-3), ("\N{MICRO SIGN}s", 1e-6):
        if seconds >= size:
            return f"{number(seconds / size)} {unit}"
    return f"{number(seconds * 1e9)} ns"


def _race_rows(race):
    for name, seconds in race.seconds.items():
        speedup, target = race.speedups.get(name), race.targets.get(name)
        heading = f"{race.workload} ({_CLOCKS[race.clock]} time per {race.unit})"
        yield {
            "workload": heading if speedup is None else "",
            "contender": name,
            "time": duration(seconds),
            "carpool's speed": "" if speedup is None else number(speedup) + TIMES,
            "target": "" if target is None else number(target) + TIMES,
            "result": "" if target is None else _VERDICTS[speedup >= target],
        }


def _figures_row(figures):
    cells = {
        name: number(value) if isinstance(value, int | float) else str(value)
        for name, value in figures.values.items()
        if value is not None
    }
    verdict = {"target": figures.target or "", "result": _VERDICTS[figures.met]}
    return {"workload": figures.row} | cells | verdict


def _table(rows):
    """Rows may differ in their columns. Empty columns are left out, and verdicts come last."""
    filled = dict.fromkeys(name for row in rows for name in row if any(r.get(name) for r in rows))
    columns = sorted(filled, key=lambda name: {"target": 1, "result": 2}.get(name, 0))
    lines = [columns, ["---"] * len(columns)]
    lines += [[row.get(name, "").replace("|", r"\|") for name in columns] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
