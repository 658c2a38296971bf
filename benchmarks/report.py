"""The table of docs/benchmarks.md, and the README's chart."""

import re
from collections.abc import Sequence

from .harness import ROOT, Job, Timing

COLUMNS = ("Job", "Ours", "Peak", "`cp` + `sync`", "Ours / `cp`", "Peer", "Its time", "Its peak", "Faster by")
HEADER = f"| {' | '.join(COLUMNS)} |\n|{'---|' * len(COLUMNS)}"
PAGE, CHART = ROOT / "docs/benchmarks.md", ROOT / "docs/benchmarks.png"
OURS_COLOUR, PEER_COLOUR = "#1f6feb", "#b6bcc4"

Results = Sequence[tuple[Job, dict[str, Timing]]]


def row(job: Job, timings: dict[str, Timing]) -> str:
    ours, copy, peer = timings["ours"], timings["cp"], timings.get("peer")
    cells = [job.name, f"{ours.seconds:.2f} s", f"{ours.peak_mb:.0f} MB"]
    cells += [f"{copy.seconds:.2f} s", f"{ours.seconds / copy.seconds:.2f}"] if copy.seconds > 0.2 else ["", ""]
    if peer and job.peer:
        cells += [
            job.peer.name,
            f"{peer.seconds:.2f} s",
            f"{peer.peak_mb:,.0f} MB",
            f"{peer.seconds / ours.seconds:.1f}x",
        ]
    return f"| {' | '.join(cells + [''] * (len(COLUMNS) - len(cells)))} |"


def publish(results: Results) -> None:
    table = "\n".join([HEADER, *(row(*result) for result in results)])
    PAGE.write_text(re.sub(rf"{re.escape(HEADER)}(\n\|.*)*", lambda _: table, PAGE.read_text()))
    _draw([(job, timings) for job, timings in results if job.headline])


def _draw(results: Results) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 0.55 * len(results) + 1), layout="constrained")
    time, memory = figure.subplots(1, 2, sharey=True)
    panels = (
        (time, "Seconds, whole process", lambda timing: timing.seconds, "{:.1f}"),
        (memory, "Peak memory, GB", lambda timing: timing.peak_mb / 1000, "{:.2f}"),
    )
    for axes, title, value, pattern in panels:
        for who, shift, colour in (("ours", -0.2, OURS_COLOUR), ("peer", 0.2, PEER_COLOUR)):
            places = [number + shift for number in range(len(results))]
            values = [value(timings[who]) for _, timings in results]
            bars = axes.barh(places, values, 0.38, color=colour, label="optimum-ckpt" if who == "ours" else "peer")
            axes.bar_label(bars, fmt=pattern, padding=3, fontsize=9)
        axes.set_title(title, loc="left")
        axes.margins(x=0.1, y=0.02)
        axes.spines[:].set_visible(False)
        axes.tick_params(left=False, bottom=False, labelbottom=False)
    labels = [f"{job.headline}\nvs {job.peer.name}" for job, _ in results if job.peer]
    time.set_yticks(range(len(results)), labels, fontsize=9)
    time.invert_yaxis()
    figure.legend(*time.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(CHART, dpi=110)
