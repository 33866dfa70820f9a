"""The README's plot."""

from collections import Counter
from pathlib import Path

from matplotlib.figure import Figure

RIGHT_COLOUR, WRONG_COLOURS = "#1b7f5c", ["#b5651d", "#8f3b3b", "#6b6b6b", "#5b4b8a"]


def draw(outcomes: dict[str, Counter[str]], right: str, stuck: dict[str, dict[int, float]], path: Path) -> None:
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    ends, times = figure.subplots(1, 2)
    wrong = sorted({outcome for counts in outcomes.values() for outcome in counts} - {right})
    done = [0] * len(outcomes)
    for outcome, colour in zip([right, *wrong], [RIGHT_COLOUR, *WRONG_COLOURS], strict=False):
        counts = [counts[outcome] for counts in outcomes.values()]
        bars = ends.barh(list(outcomes), counts, left=done, color=colour, label=outcome)
        ends.bar_label(bars, [count or "" for count in counts], label_type="center", color="white")
        done = [before + count for before, count in zip(done, counts, strict=True)]
    ends.set(title=f"How {done[0]} random Ctrl+Cs ended (10 workers)", xticks=[])
    ends.invert_yaxis()
    ends.legend(loc="upper center", bbox_to_anchor=(0.5, 0), ncols=2, frameon=False)
    for shift, (mode, seconds) in zip((-0.2, 0.2), stuck.items(), strict=True):
        colour = RIGHT_COLOUR if mode == "patched" else WRONG_COLOURS[0]
        bars = times.bar(
            [place + shift for place in range(len(seconds))], seconds.values(), 0.4, color=colour, label=mode
        )
        times.bar_label(bars, fmt="%.1f")
    times.set_xticks(range(len(stuck["stock"])), stuck["stock"])
    times.set(title="Seconds from Ctrl+C until all workers are gone", xlabel="stuck workers")
    times.margins(y=0.12)
    times.legend(frameon=False)
    for axes in (ends, times):
        axes.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110, metadata={"Software": None})
