"""The benchmark's tables and its chart."""

from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np

from targets import TARGETS
from workloads import BESIDE_PEERS, DJL_PROGRAMS, DJL_TRAINING, WORKLOADS

# Each is the first contender's time over the second's.
RATIOS = [
    ("ddp", "ours"),
    ("ddp-stock-layout", "ours"),
    ("ours", "ours-own-statistics"),
    ("ours-ranks", "ddp"),
    ("ours-one-share", "ours"),
    ("ours-one-device", "loop"),
    ("ours-java", "ours"),
    ("ours-java-child", "ours-java"),
    ("ours-java-by-hand", "ours-java"),
    ("ours-java-by-hand-one-share", "ours-java-by-hand"),
    ("djl-pytorch", "djl-on-ours-pytorch"),
    ("djl-mxnet", "djl-on-ours-mxnet"),
    ("djl-on-ours-pytorch", "ours-java"),
    ("djl-on-ours-pytorch", "ours"),
    ("gluon", "ours-mxnet"),
    ("two-replicas", "one-replica"),
    ("ours-fit", "tuned-loop"),
    ("ours-graphs", "bare-graph"),
    ("tuned-loop", "ours-graphs"),
    ("ours-8-launch", "ours-graphs"),
    ("ours-8-step", "ours-graphs"),
]
CHARTED = {
    "ours": "trainbridge, from Python",
    "ours-java": "trainbridge, from Java",
    "ddp": "DDP",
    "loop": "one-device loop",
    "djl-mxnet": "DJL on MXNet",
}


@dataclass
class Measurement:
    milliseconds: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    mebibytes: float = 0.0


Results = dict[str, dict[str, Measurement]]


def require_same_loss(workload: str, results: dict[str, Measurement]) -> None:
    """Judge by how far the loss has fallen, so that a contender that learns nothing fails."""
    losses = {who: result.losses[-1] for who, result in results.items()}
    fall = median(abs(result.losses[0] - result.losses[-1]) for result in results.values())
    if workload in DJL_PROGRAMS.keys() - DJL_TRAINING:  # Nothing learns, so it is a plain result.
        slack = 1e-3 * abs(median(losses.values()))
    else:  # bf16 keeps under three digits.
        slack = fall * (0.25 if workload in WORKLOADS and WORKLOADS[workload].bf16 else 0.05)
    if not np.ptp(list(losses.values())) < slack:
        raise SystemExit(f"On {workload} the losses differ, so the work does too: {losses}")


def tables(results: Results) -> str:
    columns = list(results.values())
    names = dict.fromkeys(who for column in columns for who in column)
    times = {
        who: [_spread(c[who].milliseconds) if who in c else "" for c in columns] for who in names
    }
    ratios = {}
    for above, below in RATIOS:
        rounds = [_ratios(column, above, below) for column in columns]
        if any(rounds):
            overall = geometric_mean(median(each) for each in rounds if each)
            ratios[f"{above} / {below}"] = [
                *(_spread(r) if r else "" for r in rounds),
                f"{overall:.2f}",
            ]
    memory = {
        who: [f"{c[who].mebibytes:.0f}" if who in c else "" for c in columns] for who in names
    }
    return "\n\n".join(
        [
            _table(["Target", "Bound", "Measured", "Met"], _targets(results)),
            _table(["Ratio of step times", *results, "Geometric mean"], ratios),
            _table(["Milliseconds a step", *results], times),
            _table(["Peak resident MiB", *results], memory),
        ]
    )


def draw_chart(results: Results, file: Path) -> None:
    from matplotlib import pyplot

    results = {name: column for name, column in results.items() if name in BESIDE_PEERS}
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, panels = pyplot.subplots(
        1, len(results), figsize=(11, 2.4), sharey=True, squeeze=False, layout="constrained"
    )
    for panel, (workload, column) in zip(panels[0], results.items(), strict=True):
        shown = [who for who in reversed(CHARTED) if who in column]
        bars = panel.barh(
            [CHARTED[who] for who in shown],
            [median(column[who].milliseconds) for who in shown],
            color=["tab:blue" if who.startswith("ours") else "silver" for who in shown],
        )
        panel.bar_label(bars, fmt="%.3g", padding=2)
        panel.set(title=workload, xlabel="ms a step", xticks=[])
        panel.margins(x=0.2)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(file, metadata={"Date": None})


def _ratios(column: dict[str, Measurement], above: str, below: str) -> list[float]:
    """Round by round, so that a slow spell of the machine cancels. Empty if either did not run."""
    if not {above, below} <= column.keys():
        return []
    pairs = zip(column[above].milliseconds, column[below].milliseconds, strict=True)
    return [first / second for first, second in pairs]


def _targets(results: Results) -> dict[str, list[str]]:
    """A target is judged only if all of its workloads ran."""
    rows = {}
    for target in TARGETS:
        rounds = [_ratios(results.get(w, {}), target.above, target.below) for w in target.workloads]
        if all(rounds):
            value = geometric_mean(map(median, rounds))
            met = value >= target.bound if target.at_least else value <= target.bound
            name = f"{target.measure}: {target.above} / {target.below}"
            rows[f"{name} on {', '.join(target.workloads)}"] = [
                f"at {'least' if target.at_least else 'most'} {target.bound:.2f}",
                f"{value:.3f}",
                "yes" if met else "no",
            ]
    return rows


def _spread(values: list[float]) -> str:
    low, middle, high = np.percentile(values, [25, 50, 75])
    digits = 2 if middle < 10 else 1 if middle < 100 else 0
    return f"{middle:.{digits}f} ({low:.{digits}f}-{high:.{digits}f})"


def _table(header: list[str], rows: dict[str, list[str]]) -> str:
    lines = [header, ["---"] * len(header), *([name, *cells] for name, cells in rows.items())]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
