"""Draws the JSON of `kvferry bench` as an SVG chart: bench_chart.py RESULTS.json CHART.svg"""

import json
import sys
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

Row = dict[str, Any]

# Okabe and Ito's colours, which stay apart for colour-blind readers.
STYLES = {
    "kvferry": ("#332288", "o", "-"),
    "kvferry plain": ("#000000", "o", "-"),
    "kvferry tls": ("#0072b2", "o", "-"),
    "kvferry tcp": ("#56b4e9", "v", "-"),
    "kvferry quic": ("#b3dcf5", "v", "--"),
    "nixl write": ("#d55e00", "s", "-"),
    "nixl read": ("#e69f00", "s", "--"),
    "nixl sgl write": ("#882255", "D", "-"),
    "nixl sgl read": ("#cc79a7", "D", "--"),
    "mooncake write": ("#009e73", "^", "-"),
    "mooncake read": ("#8fd3bf", "^", "--"),
    "iperf3": ("#777777", "", ":"),
}


def style(name: str) -> tuple[str, str, str]:
    return STYLES.get(name, STYLES["kvferry"])


def series(rows: list[Row]) -> dict[str, list[tuple[int, Row]]]:
    """For each mover, its results with the index of their row."""
    found: dict[str, list[tuple[int, Row]]] = {}
    for index, row in enumerate(rows):
        for entry in [{**row, "name": f"kvferry {row['transport']}"}, *row["others"]]:
            if "gb_per_s" in entry:
                found.setdefault(entry["name"], []).append((index, entry))
    return found


def speeds(points: list[tuple[int, Row]]) -> tuple[list[float], list[list[float]]]:
    """The medians, and how far the slowest and fastest rounds lie from them."""
    below = [entry["gb_per_s"] - entry["min_gb_per_s"] for _, entry in points]
    above = [entry["max_gb_per_s"] - entry["gb_per_s"] for _, entry in points]
    return [entry["gb_per_s"] for _, entry in points], [below, above]


def draw_workloads(axes: Axes, rows: list[Row]) -> None:
    movers = series(rows)
    width = 0.85 / len(movers)
    for place, (name, points) in enumerate(movers.items()):
        medians, spread = speeds(points)
        xs = [index + (place - (len(movers) - 1) / 2) * width for index, _ in points]
        whiskers = {"elinewidth": 0.7}
        axes.bar(
            xs, medians, width, yerr=spread, error_kw=whiskers, color=style(name)[0], label=name
        )
    axes.set_xticks(range(len(rows)), [row["workload"] for row in rows])
    axes.set_title("Workloads")


def draw_sweep(axes: Axes, rows: list[Row]) -> None:
    sizes = [row["page_bytes"] for row in rows]
    for name, points in series(rows).items():
        medians, spread = speeds(points)
        color, marker, line = style(name)
        xs = [sizes[index] for index, _ in points]
        axes.errorbar(
            xs,
            medians,
            spread,
            color=color,
            marker=marker,
            ls=line,
            ms=4,
            elinewidth=0.7,
            label=name,
        )
    axes.set_xscale("log", base=2)
    axes.set_xticks(sizes, [row["workload"].removeprefix("pages of ") for row in rows])
    axes.set_title("Page size")


def main() -> None:
    results = json.loads(Path(sys.argv[1]).read_text())
    rows = results if isinstance(results, list) else [results]
    drawings = {"workloads": draw_workloads, "sweep": draw_sweep}
    panels = [
        (draw, chosen)
        for scenario, draw in drawings.items()
        if (chosen := [row for row in rows if row["scenario"] == scenario])
    ]
    if not panels:
        print("No chart: it shows the workloads and the sweep, and neither ran.", file=sys.stderr)
        return
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "kvferry", "font.size": 9})
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    grid = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (draw, chosen) in zip(grid, panels, strict=True):
        draw(axes, chosen)
        axes.set_axisbelow(True)
        axes.grid(axis="y", color="#e4e4e4")
        axes.spines[["top", "right"]].set_visible(False)
    grid[0].set_ylim(bottom=0)
    grid[0].set_ylabel("GB/s")
    first = panels[0][1][0]
    figure.suptitle(
        f"{first['memory'].capitalize()} memory, {first['network']}: "
        f"medians of {first['rounds']} rounds, with the slowest and the fastest"
    )
    handles, names = grid[-1].get_legend_handles_labels()
    columns = min(len(names), 5)
    figure.legend(handles, names, loc="outside lower center", ncols=columns, frameon=False)
    figure.savefig(sys.argv[2], metadata={"Date": None})


if __name__ == "__main__":
    main()
