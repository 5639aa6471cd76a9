"""What a sweep ends in: a printed table, the same as JSON and as CSV, and plots."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from omnirun.jobs.store.locked_folder import LockedFolder

TABLE = "sweep.json"
_FIGURES = "tokens_per_s", "rtf", "first_output_ms.p50", "wall_s"  # these have a spread over a benchmark's repeats
_MAX_NAMED_LINES = 10  # in a plot's legend
_MAX_NAMED_POINTS = 16  # in the plot of quality, which labels more than these by their folders
_QUALITY_PLOT = "quality.png"
# The plot's speed is the first of these that the sweep has. A job that only reads prompts makes no tokens.
_SPEEDS = {"rtf": "rtf (lower is faster)", "tokens_per_s": "tokens/s (higher is faster)", "wall_s": "wall time in s"}
_PNG_MARK = b"Software\0omnirun"

Metrics = Mapping[str, Any]


class Point(NamedTuple):
    labels: Mapping[str, str]  # its folder, then its value of each swept key
    outcome: Metrics | str  # or the reason why it has none


def figure(metrics: Metrics, name: str) -> Any:
    """A value of metrics.json by its dotted name, or None."""
    value: Any = metrics
    for key in name.split("."):
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def objectives(metrics: Metrics) -> list[str]:
    """The names in the `bench.objective` of a config, or of a benchmark's metrics. Other metrics have none."""
    objective = figure(metrics, "bench.objective") or []
    return [objective] if isinstance(objective, str) else objective


def has_errors(metrics: Metrics) -> bool:
    """Whether a request or a scorer failed."""
    return bool(metrics["errors"] or metrics.get("quality_errors"))


def write_report(root: LockedFolder, points: Sequence[Point]) -> None:
    entries = [{"point": labels, "failure" if isinstance(x, str) else "metrics": x} for labels, x in points]
    root.write_json(TABLE, entries)
    print_table(points)
    root.write_unless_foreign("sweep.csv", _csv(points), mark=b",ran_as,tokens_per_s,")
    root.write_unless_foreign("sweep.png", _plot(points), mark=_PNG_MARK)
    if plot := _quality_plot(points):
        root.write_unless_foreign(_QUALITY_PLOT, plot, mark=_PNG_MARK)
    elif root.has(_QUALITY_PLOT) and _PNG_MARK in root.read(_QUALITY_PLOT):  # It shows an earlier sweep's scores.
        root.remove(_QUALITY_PLOT)


def print_table(points: Sequence[Point]) -> None:
    """Print one line for each point: its labels, then its metrics or the reason why it has none."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    lines = []
    for labels, outcome in points:
        cells = {"failure": outcome} if isinstance(outcome, str) else _cells(outcome)
        lines.append({**labels, **cells})
    columns = list(dict.fromkeys(name for line in lines for name in line))
    columns.sort(key=lambda name: name == "failure")  # "failure" goes last, and the rest keep their order.
    table = Table(*columns, box=None)
    for line in lines:
        table.add_row(*(Text(line.get(name, "")) for name in columns))
    Console(width=10_000).print(table)  # At this width, a long line may wrap in the terminal but is never cut.


def _cells(metrics: Metrics) -> dict[str, str]:
    spread = _spread(metrics, "wall_s")
    figures = {
        **{name: (score, ".4g") for name, score in _group(metrics, "quality").items()},
        "tokens/s": (metrics["tokens_per_s"], ".1f"),
        "rtf": (metrics["rtf"], ".3f"),
        "first ms": (metrics["first_output_ms"]["p50"], ".0f"),
        "wall s": (metrics["wall_s"], ".2f"),
        "spread": (spread and (spread[1] - spread[0]) / metrics["wall_s"], ".1%"),
        "startup s": (metrics["startup_s"], ".1f"),
        "recompiles": (metrics.get("recompiles"), "d"),
        "errors": (metrics["errors"] or None, "d"),
        "quality errors": (metrics.get("quality_errors") or None, "d"),
    }
    cells = {name: format(value, spec) for name, (value, spec) in figures.items() if value is not None}
    return {"ran as": _ran_as(metrics), **_group(metrics, "parts"), **cells}


def _group(metrics: Metrics, key: str) -> dict[str, Any]:
    """The entries of a mapping that only some metrics have, by their dotted names."""
    return {f"{key}.{name}": value for name, value in metrics.get(key, {}).items()}


def _group_names(points: Sequence[Point], key: str) -> list[str]:
    return list(dict.fromkeys(name for _, metrics in _measured(points) for name in _group(metrics, key)))


def _measured(points: Sequence[Point]) -> list[tuple[Mapping[str, str], Metrics]]:
    return [(labels, outcome) for labels, outcome in points if not isinstance(outcome, str)]


def _ran_as(metrics: Metrics) -> str:
    return " ".join(metrics[key] for key in ("compile", "dtype", "quantize") if metrics.get(key))


def _spread(metrics: Metrics, name: str) -> tuple[float, float] | None:
    """A figure's least and greatest value over a benchmark's repeats, if there were several."""
    values = [figure(repeat, name) for repeat in metrics.get("repeats", ())]
    return (min(values), max(values)) if len(values) > 1 and None not in values else None


def _figure_names(points: Sequence[Point]) -> list[str]:
    """The usual figures, and any other that a benchmark has as its objective."""
    names = list(_FIGURES)
    for _, outcome in points:
        names += [] if isinstance(outcome, str) else objectives(outcome)
    return list(dict.fromkeys(names))


def _csv(points: Sequence[Point]) -> bytes:
    names = _figure_names(points)
    with_spreads = [f"{name}{suffix}" for name in names for suffix in ("", "_min", "_max")]
    scores = _group_names(points, "quality")
    errors = ["errors", "quality_errors"] if scores else ["errors"]
    # The figures follow `ran_as` at once, because that is how a sweep.csv is known to be omnirun's.
    columns = [*points[0].labels, *_group_names(points, "parts"), "ran_as", *with_spreads, *scores, *errors, "failure"]
    text = io.StringIO()
    writer = csv.DictWriter(text, columns)
    writer.writeheader()
    for labels, outcome in points:
        row: dict[str, Any] = dict(labels)
        if isinstance(outcome, str):
            row["failure"] = outcome
        else:
            row |= {"ran_as": _ran_as(outcome), **_group(outcome, "parts"), **_group(outcome, "quality")}
            row |= {name: outcome.get(name) for name in errors}
            for name in names:
                row[name] = figure(outcome, name)
                row[f"{name}_min"], row[f"{name}_max"] = _spread(outcome, name) or (None, None)
        writer.writerow(row)
    return text.getvalue().encode(errors="replace")


def _plot(points: Sequence[Point]) -> bytes:
    """A PNG with a row of panels for each figure, and a column for each swept key."""
    import matplotlib
    from matplotlib.figure import Figure

    measured = _measured(points)
    keys = list(points[0].labels)[1:] or ["folder"]
    names = _with_values(points, [*_group_names(points, "quality"), *_figure_names(points)])
    with matplotlib.rc_context({"text.parse_math": False}):  # a label is the user's text, dollar signs included
        sheet = Figure(figsize=(4.5 * len(keys), 2.5 * max(len(names), 1)), layout="constrained")
        if names:
            panels = sheet.subplots(len(names), len(keys), squeeze=False, sharex="col", sharey="row")
            for column, key in enumerate(keys):
                for row, name in enumerate(names):
                    _draw_panel(panels[row, column], measured, key, name, has_legend=row == 0)
                    panels[row, 0].set_ylabel(name)
                panels[-1, column].set_xlabel(key)
        return _png(sheet)


def _with_values(points: Sequence[Point], names: Sequence[str]) -> list[str]:
    return [name for name in names if any(figure(metrics, name) is not None for _, metrics in _measured(points))]


def _png(sheet: Any) -> bytes:
    image = io.BytesIO()
    sheet.savefig(image, format="png", dpi=120, metadata={"Software": "omnirun"})
    return image.getvalue()


def _draw_panel(
    axes: Any, measured: Sequence[tuple[Mapping[str, str], Metrics]], key: str, name: str, *, has_legend: bool
) -> None:
    """One figure against one key. A line joins the points that agree in all other keys, and a bar spans the repeats."""
    places: list[Any] = [labels[key] for labels, _ in measured]
    try:
        places = [float(place) for place in places]
    except ValueError:
        axes.tick_params("x", labelrotation=15)
    lines = defaultdict(list)
    for place, (labels, metrics) in zip(places, measured, strict=True):
        if (value := figure(metrics, name)) is not None:
            least, greatest = _spread(metrics, name) or (value, value)
            others = ", ".join(f"{other}={x}" for other, x in labels.items() if other not in (key, "folder"))
            lines[others].append((place, value, value - least, greatest - value))
    for others, line in lines.items():
        if isinstance(line[0][0], float):
            line.sort()
        x, y, below, above = zip(*line, strict=True)
        axes.errorbar(x, y, [below, above], marker="o", capsize=3, label=others)
    axes.update_datalim([(0, 0)], updatex=False)
    if has_legend and 1 < len(lines) <= _MAX_NAMED_LINES:
        axes.legend(fontsize="x-small")


def _quality_plot(points: Sequence[Point]) -> bytes | None:
    """A PNG with a panel for each scorer, which shows its mean against speed. None if the sweep has no scores."""
    import matplotlib
    from matplotlib.figure import Figure

    names = _with_values(points, _group_names(points, "quality"))
    if not names:
        return None
    speed = next((name for name in _SPEEDS if any(metrics[name] for _, metrics in _measured(points))), "wall_s")
    with matplotlib.rc_context({"text.parse_math": False}):
        sheet = Figure(figsize=(7, 4.5 * len(names)), layout="constrained")
        for [axes], name in zip(sheet.subplots(len(names), squeeze=False), names, strict=True):
            marks = []
            for labels, metrics in _measured(points):
                x = figure(metrics, speed)
                y = figure(metrics, name)
                if x is not None and y is not None:
                    marks.append((x, y, _point_name(labels, metrics, is_brief=len(points) > _MAX_NAMED_POINTS)))
            axes.set_xlabel(_SPEEDS[speed])
            axes.set_ylabel(name)
            _draw_labelled(axes, marks)
        return _png(sheet)


def _point_name(labels: Mapping[str, str], metrics: Metrics, *, is_brief: bool) -> str:
    swept = [f"{key}={value}" for key, value in labels.items() if key != "folder"]
    name = labels["folder"] if is_brief or not swept else ", ".join(swept)
    name = re.sub(r"\d+\.\d{10,}", lambda number: f"{float(number[0]):.3g}", name)  # A sweeper draws such values.
    return f"{name} ({metrics['errors']} failed)" if metrics["errors"] else name


def _draw_labelled(axes: Any, marks: Sequence[tuple[float, float, str]]) -> None:
    """Draw each point with its label, which moves up if it would cover an earlier one."""
    axes.scatter([x for x, _, _ in marks], [y for _, y, _ in marks])
    axes.update_datalim([(0, 0)], updatey=False)  # From zero, the noise in a timing looks as small as it is.
    axes.margins(0.15)
    axes.autoscale_view()
    left, right = axes.get_xlim()
    axes.figure.draw_without_rendering()  # This settles the layout, so that the labels can be measured.
    boxes: list[Any] = []
    for x, y, text in sorted(marks, key=lambda mark: mark[1]):
        side = -1 if x > (left + right) / 2 else 1
        label = axes.annotate(
            text,
            (x, y),
            xytext=(12 * side, 8),
            textcoords="offset points",
            horizontalalignment="right" if side < 0 else "left",
            fontsize="small",
            arrowprops={"arrowstyle": "-", "color": "grey", "linewidth": 0.5, "relpos": (side < 0, 0.5)},
            in_layout=False,
        )
        while (box := _text_box(label)).count_overlaps(boxes):
            label.set_y(label.get_position()[1] + 4)
        boxes.append(box)


def _text_box(label: Any) -> Any:
    """Where an annotation's text lies. Its own `get_window_extent` would include the line to its point."""
    from matplotlib.text import Text

    label.get_window_extent()  # This places the text.
    return Text.get_window_extent(label)
