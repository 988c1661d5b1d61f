"""Shows the levels' results as a table, and as latency against throughput."""

from typing import TYPE_CHECKING, Any

from nereid.cli.bench.load import PERCENTILES

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LATENCIES = {
    "first_token_ms": "first token",
    "inter_token_ms": "inter token",
    "request_ms": "request",
}
CHART_FORMATS = (".png", ".svg", ".pdf")
_TOTALS = {
    "requests": "done",
    "failed": "failed",
    "requests_per_second": "req/s",
    "output_tokens_per_second": "tokens/s",
}
_SHOWN = ("p50", "p99")
_WIDTH = 9


def table_header(load: str) -> str:
    groups = "".join(f"{title + ', ms':>{2 * _WIDTH}}" for title in LATENCIES.values())
    titles = _line([load, *_TOTALS.values(), *_SHOWN * len(LATENCIES)])
    return f"{groups:>{len(titles)}}\n{titles}"


def table_row(load: str, level: dict[str, Any]) -> str:
    times = [(level[name] or {}).get(p, "-") for name in LATENCIES for p in _SHOWN]
    return _line([f"{level[load]:g}", *(level[name] for name in _TOTALS), *times])


def _line(cells: list[Any]) -> str:
    texts = [f"{x:.{2 if x < 10 else 1}f}" if isinstance(x, float) else str(x) for x in cells]
    return f"{texts[0]:>11}" + "".join(f" {text:>{_WIDTH - 1}}" for text in texts[1:])


def chart(load: str, levels: list[dict[str, Any]], title: str) -> "Figure":
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 4.2), layout="constrained")
    figure.suptitle(f"{title}. Labels give the {load}.", parse_math=False)
    for axes, (name, label) in zip(figure.subplots(1, 3), LATENCIES.items(), strict=True):
        timed = sorted((level for level in levels if level[name]), key=lambda level: level[load])
        rates = [level["output_tokens_per_second"] for level in timed]
        for p in PERCENTILES:
            axes.plot(rates, [level[name][f"p{p}"] for level in timed], "o-", label=f"p{p}")
        for rate, level in zip(rates, timed, strict=True):
            text = f"{level[load]:g}" + f" ({level['failed']} failed)" * bool(level["failed"])
            axes.annotate(text, (rate, level[name]["p50"]), (5, -12), textcoords="offset points")
        axes.set(xlabel="output tokens/s", ylabel=f"{label}, ms", xlim=(0, None), ylim=(0, None))
        axes.grid(alpha=0.3)
        axes.legend()
    return figure
