"""`inspect --plot`: pictures of its results. Only this file imports matplotlib, which is an extra."""

import itertools
import os
from collections.abc import Callable

import numpy as np

from lmshard.display import short
from lmshard.errors import LmshardError, safe
from lmshard.jobs.perform import Result

try:
    import matplotlib
    from matplotlib.axes import Axes
    from matplotlib.backend_bases import FigureCanvasBase
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch
    from matplotlib.ticker import FuncFormatter, NullFormatter, PercentFormatter
except ImportError:
    raise LmshardError("--plot needs matplotlib. Install it with `pip install 'lmshard[plot]'`.") from None

Draw = Callable[[Figure, Result], None]

_COLORS = ("C0", "C1", "C2", "C3", "C4", "C5", "C6", "C8", "C9")  # C7 is grey, like the rest
_REST = "0.75"
_VALUES_SHOWN = 30
_STYLE = {"axes.spines.top": False, "axes.spines.right": False, "text.parse_math": False}  # names may hold a $


def require_format(path: str) -> None:
    if os.path.splitext(path)[1][1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise LmshardError(f"The name {path} gives no format of picture. End it with .png, .svg or .pdf.")


def save(path: str, draw: Draw, result: Result) -> None:
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(10, 4.5), dpi=130, layout="constrained")
        draw(figure, result)
        figure.savefig(path)


def plan(figure: Figure, result: Result) -> None:
    """Over the run's tokens: each source's share, its share of the trained ones if that differs, and its epochs."""
    stages, names = result["stages"], [name for name, used in result["usage"].items() if used["samples"]]
    edges = np.cumsum([0, *(stage["tokens"] for stage in stages)], dtype=float)
    colors = _colors(names, result["usage"])

    def by_stage(key: str) -> np.ndarray:
        return np.array([[stage["usage"].get(name, {}).get(key, 0) for stage in stages] for name in names], float)

    shares = {f"share of {key.replace('_', ' ')}": by_stage(key) for key in ("tokens", "trained_tokens")}
    shares = {label: counts / np.maximum(counts.sum(0), 1) for label, counts in shares.items()}
    if np.ptp(list(shares.values()), axis=0).max() < 0.005:
        shares.popitem()
    figure.set_figheight(2.6 * len(shares) + 3.6)
    *share_axes, epoch_axes = all_axes = figure.subplots(len(shares) + 1, sharex=True)
    for axes, (label, values) in zip(share_axes, shares.items()):
        bands = [values[names.index(name)] for name in colors]
        tops = np.cumsum([np.zeros(len(stages)), *bands, 1 - np.sum(bands, 0)], axis=0)
        for bottom, top, color in zip(tops, tops[1:], [*colors.values(), _REST]):
            axes.stairs(top, edges, baseline=bottom, fill=True, color=color)
        axes.set(ylabel=label, ylim=(0, 1))
        axes.yaxis.set_major_formatter(PercentFormatter(1))

    in_sight = 2 * max(used["epochs"] for used in result["usage"].values())  # a far cap would flatten the lines
    caps = {name: cap for name in colors if (cap := result["sources"][name]["max_epochs"]) and cap <= in_sight}
    for name, epochs in zip(names, by_stage("epochs")):
        epoch_axes.plot(edges, np.cumsum([0, *epochs]), color=colors.get(name, _REST), zorder=2 + (name in colors))
    for name, cap in caps.items():
        epoch_axes.axhline(cap, color=colors[name], linestyle=":")
    epoch_axes.set(xlabel="tokens of the run", ylabel="epochs", xlim=(0, edges[-1]), ylim=(0, None))
    epoch_axes.xaxis.set_major_formatter(_counts())

    for axes, edge in itertools.product(all_axes, edges[1:-1]):
        axes.axvline(edge, color="0.85" if axes is epoch_axes else "white", linewidth=0.8, zorder=1.5)
    _name_stages(share_axes[0], [stage["name"] for stage in stages], edges)
    legend: list[Patch | Line2D] = [Patch(color=color, label=safe(name)) for name, color in colors.items()]
    if len(names) > len(colors):
        legend.append(Patch(color=_REST, label=f"{len(names) - len(colors)} others"))
    if caps:
        legend.append(Line2D([], [], color="0.3", linestyle=":", label="max_epochs"))
    figure.legend(handles=legend, loc="outside right center", frameon=False)
    figure.suptitle(safe(f"{result['path']}: {result['steps']:,} steps, {short(result['tokens'])} tokens"))


def _colors(names: list[str], usage: Result) -> dict[str, str]:
    """For the sources that give the most tokens, and by turns those that are repeated most."""
    ranked = (sorted(names, key=lambda name: -usage[name][key]) for key in ("tokens", "epochs"))
    chosen = list(dict.fromkeys(itertools.chain.from_iterable(zip(*ranked))))[: len(_COLORS)]
    return dict(zip((name for name in names if name in chosen), _COLORS))


def _name_stages(axes: Axes, names: list[str], edges: np.ndarray) -> None:
    """Where names would overlap, that of the longer stage stays."""
    named: dict[float, str] = {}
    for number in np.argsort(-np.diff(edges), kind="stable"):
        middle = (edges[number] + edges[number + 1]) / 2
        if all(abs(middle - other) > 0.025 * edges[-1] for other in named):
            named[middle] = safe(names[number])
    top = axes.secondary_xaxis("top")
    top.set_xticks(list(named), list(named.values()), rotation=40, ha="left", rotation_mode="anchor")


def lengths(figure: Figure, result: Result) -> None:
    """A histogram for each dataset."""
    datasets = result.get("datasets", [result])
    figure.set_figheight(1.5 + 3 * len(datasets))
    for axes, dataset in zip(figure.subplots(len(datasets), squeeze=False, sharex=True)[:, 0], datasets):
        if "lengths" not in dataset:
            raise LmshardError(f"{dataset['path']} has no document boundaries, and so no lengths. Leave --plot out.")
        buckets = [bucket for bucket in dataset["lengths"]["histogram"] if bucket["from"]]
        starts, counts = ([bucket[key] for bucket in buckets] for key in ("from", "documents"))
        bars = axes.bar(starts, counts, width=starts, align="edge", edgecolor="white")
        axes.bar_label(bars, [short(count) for count in counts])
        _log_scale(axes, 2)
        axes.yaxis.set_major_formatter(_counts())
        title = f"{dataset['path']}: mean {dataset['lengths']['mean']:,.0f}, longest {dataset['lengths']['longest']:,}"
        axes.set(title=safe(title), ylabel="pieces" if dataset.get("packing") else "documents")
        axes.margins(y=0.1)
    axes.set_xlabel("length in tokens")


def breakdown(figure: Figure, result: Result) -> None:
    """The share that each value has or, for a number with many values, that a threshold would keep."""
    axes, values, field = figure.subplots(), result["values"], safe(result["by"])
    keys = ["documents", "tokens", *(["trained_tokens"] if result["trained_tokens"] != result["tokens"] else [])]
    is_curve = result["quantiles"] and (len(values) > _VALUES_SHOWN or not result["has_all_values"])
    rows = result["quantiles"] if is_curve else values[:_VALUES_SHOWN]
    for number, key in enumerate(keys):
        shares, label = [row[key] / max(1, result[key]) for row in rows], key.replace("_", " ")
        if is_curve:
            axes.plot([row["value"] for row in rows], shares, marker="o", label=label)
        else:
            height = 0.8 / len(keys)
            axes.barh(np.arange(len(rows)) - 0.4 + number * height, shares, height, align="edge", label=label)
    if is_curve:
        axes.set(title=f"What {field} >= x keeps, at its quantiles", xlabel=f"x, a value of {field}", ylim=(0, None))
        if 0 < 100 * rows[0]["value"] < rows[-1]["value"]:
            _log_scale(axes, 10)
    else:
        figure.set_figheight(1.8 + 0.32 * len(rows))
        axes.set_yticks(range(len(rows)), [_label(row["value"]) for row in rows])
        some = f": the largest {len(rows)} of {len(values):,} values" if len(values) > len(rows) else ""
        axes.set(title=f"Shares by {field}{some}", ylim=(len(rows) - 0.4, -0.6))
    (axes.yaxis if is_curve else axes.xaxis).set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside right center", frameon=False)


def _label(value: object) -> str:
    """A long one keeps its end, which is where paths and URLs differ."""
    text = "(null)" if value is None else safe(str(value))
    return text if len(text) <= 44 else f"{text[:14]}…{text[-29:]}"


def _log_scale(axes: Axes, base: int) -> None:
    """With plain numbers: its own labels are TeX, which is off."""
    axes.set_xscale("log", base=base)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.12g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())


def _counts() -> FuncFormatter:
    return FuncFormatter(lambda count, _: short(count))
