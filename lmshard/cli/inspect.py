"""`lmshard inspect`, and its reports: of one dataset, or of what a plan or a mixture would use of several."""

import math
from collections.abc import Callable, Iterator

from lmshard.cli.flags import command
from lmshard.cli.reports import describe_append, print_result, summary_rows
from lmshard.display import by_reason, short, table, tell_warning
from lmshard.errors import counted, safe
from lmshard.jobs.perform import Result
from lmshard.options.commands import InspectOptions

_SOURCES_SHOWN = 10
_APPENDS_SHOWN = 10
_VALUES_SHOWN = 30
_TRAINED = "trained tokens"
_BAR_WIDTH = 40


@command(InspectOptions, "Describe a dataset, or what a run would use of several.")
def inspect(options: InspectOptions) -> None:
    """Describe a dataset: splits, sources, tokenizer, accounting and document lengths. For a plan, or with --tokens,
    say how many tokens and epochs of each dataset the run would take.

    \b
    Examples:
      lmshard inspect out
      lmshard inspect web --by meta.lang
      lmshard inspect run.yaml --plot run.png
      lmshard inspect web code math --weights 0.6,0.2,0.2 --tokens 300B
    """
    if options.plot:  # first, since a pass over the index may take long
        from lmshard.cli import plot

        plot.require_format(options.plot)
    result, report = _inspected(options)
    print_result(result, report, options.json)
    if options.plot:
        plot.save(options.plot, plot.plan if options.plan else plot.breakdown if options.by else plot.lengths, result)


def _inspected(options: InspectOptions) -> tuple[Result, Callable[[Result], list[str]]]:
    from lmshard.jobs import summary

    if options.plan:
        from lmshard.jobs.plans import describe_plan

        return describe_plan(options.plan, options.state, tell_warning), _plan
    if options.by:
        from lmshard.jobs.breakdown import breakdown

        return breakdown(options.datasets, options.by), _breakdown
    if options.tokens is not None:
        usage = summary.planned_usage(options.datasets, options.weights, options.tokens, options.seq_len, tell_warning)
        return usage, _usage
    if len(options.datasets) == 1:
        return summary.inspect(options.datasets[0]), _description
    return {"datasets": list(map(summary.inspect, options.datasets))}, _descriptions


def _description(result: Result) -> list[str]:
    lines = table(result["path"], summary_rows(result))
    if "sources" not in result:
        return lines
    if result.get("appends"):
        lines += ["", *_appends(result["appends"])]
    return [*lines, "", *_largest_sources(result), "", *_length_histogram(result)]


def _descriptions(result: Result) -> list[str]:
    return [line for dataset in result["datasets"] for line in ["", *_description(dataset)]][1:]


def _breakdown(result: Result) -> list[str]:
    """Each row's share is of all the tokens."""

    def row(label: str, counts: Result) -> str:
        share = counts["tokens"] / result["tokens"]
        trained = f" {counts['trained_tokens']:>17,}" if has_masks else ""
        return safe(f"  {counts['documents']:>13,} {counts['tokens']:>17,} {share:>7.1%}{trained}  {label:.100}")

    has_masks = result["trained_tokens"] != result["tokens"]
    header = f"  {'documents':>13} {'tokens':>17} {'share':>7}{f' {_TRAINED:>17}' if has_masks else ''}  "
    values, quantiles = result["values"], result["quantiles"]
    lines = [header + safe(result["by"])]
    if not quantiles or len(values) <= _VALUES_SHOWN:
        lines += [
            row("(null)" if each["value"] is None else str(each["value"]), each) for each in values[:_VALUES_SHOWN]
        ]
        if len(values) > _VALUES_SHOWN:
            lines.append(f"  and {len(values) - _VALUES_SHOWN:,} more values, which --json lists")
    if quantiles and (len(values) > _VALUES_SHOWN or not result["has_all_values"]):
        lines[1:] = [row(f">= {each['value']:<12.6g} quantile {each['quantile']:.0%}", each) for each in quantiles]
        lines += [row("(null)", each) for each in values if each["value"] is None]
    elif quantiles:
        lines.append("  quantiles: " + ", ".join(f"{each['quantile']:.0%} {each['value']:.6g}" for each in quantiles))
    return [*lines, row("in all", result)]


def _appends(appends: list[Result]) -> list[str]:
    lines = [f"{counted(len(appends), 'append')}, latest last"]
    hidden = max(0, len(appends) - _APPENDS_SHOWN)
    if hidden:
        lines.append(f"  {hidden:,} before these, which --json lists")
    for number, added in enumerate(appends[hidden:], hidden + 1):
        skipped = added["accounting"]["skipped"]
        lines.append(
            f"  {number:>6,}  {describe_append(added)}" + (f"; skipped {by_reason(skipped)}" if skipped else "")
        )
    return lines


def _largest_sources(result: Result) -> list[str]:
    sources = sorted(result["sources"], key=lambda source: source["tokens"], reverse=True)
    lines = [f"{counted(len(sources), 'source')}, largest first"]
    for source in sources[:_SOURCES_SHOWN]:
        share = source["tokens"] / result["tokens"]
        lines.append(safe(f"  {share:6.1%} {source['tokens']:>15,} tokens  {source['name']}"))
    if len(sources) > _SOURCES_SHOWN:
        lines.append(f"  and {len(sources) - _SOURCES_SHOWN:,} more, which --json lists")
    return lines


def _length_histogram(result: Result) -> list[str]:
    lengths = result["lengths"]
    noun = "Piece" if result.get("packing") else "Document"
    lines = [f"{noun} lengths in tokens: mean {lengths['mean']:,.0f}, longest {lengths['longest']:,}"]
    most = max(bucket["documents"] for bucket in lengths["histogram"])
    for bucket in lengths["histogram"]:
        bar = "#" * math.ceil(_BAR_WIDTH * bucket["documents"] / most)
        lines.append(f"  {bucket['from']:>9,} to {bucket['to']:<9,} {bar:<{_BAR_WIDTH}} {bucket['documents']:,}")
    return lines


def _usage(result: Result) -> list[str]:
    width = max(len("dataset"), *map(len, result["usage"]))
    layout = f"{{:<{width}}} {{:>7}} {{:>8}} {{:>15}} {{:>8}} {{:>8}} {{:>9}}"
    lines = [
        f"After {short(result['tokens'])} tokens, in samples of {result['seq_len']:,}:",
        layout.format("dataset", "weight", "size", "samples", "tokens", "trained", "epochs"),
    ]
    for name, used in result["usage"].items():
        share, size = f"{result['shares'][name]:.1%}", short(result["sizes"][name])
        counts = f"{used['samples']:,}", short(used["tokens"]), short(used["trained_tokens"])
        lines.append(layout.format(name, share, size, *counts, f"{used['epochs']:,.2f}"))
    return [safe(line) for line in lines]


def _plan(result: Result) -> list[str]:
    width = max(len("source"), *map(len, result["sources"]))
    layout = f"  {{:<{width}}} {{:>8}} {{:>7}} {{:>9}} {{:>7}} {{:>9}} {{:>12}}"

    def rows(usage: Result, with_caps: bool = False) -> Iterator[str]:
        totals = {key: max(1, sum(used[key] for used in usage.values())) for key in ("tokens", "trained_tokens")}
        for name, used in usage.items():
            counts = [text for key, total in totals.items() for text in (short(used[key]), f"{used[key] / total:.1%}")]
            row = layout.format(name, *counts, f"{used['epochs']:,.3f}", short(used["skipped_tokens"]))
            cap = result["sources"][name]["max_epochs"]
            yield f"{row}  max_epochs {cap:g}" if with_caps and cap is not None else row

    lines = [layout.format("source", "tokens", "share", "trained", "share", "epochs", "passed over")]
    for stage in result["stages"]:
        steps = f"steps {stage['start']:,} to {stage['start'] + stage['steps'] - 1:,}"
        shape = f"{counted(stage['global_batch_size'], 'row')} of {stage['seq_len']:,}"
        lines += [f"{stage['name']}: {steps}, {shape}, {short(stage['tokens'])} tokens", *rows(stage["usage"])]
    lines += [f"in all: {counted(result['steps'], 'step')}, {short(result['tokens'])} tokens"]
    return [safe(line) for line in (*lines, *rows(result["usage"], with_caps=True))]
