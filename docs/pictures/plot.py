"""Draws the README's plot from the figures in the manual: `python docs/pictures/plot.py`."""

from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

OURS, OTHER = "#3b7fc4", "#a8a8a8"
GIB_IN_GB = 2**30 / 1e9

# Each bar has its label, its milliseconds and its colour.
BARS = [
    ("Computed by the model (until the first token)", 229, OTHER),  # deployment.md
    ("From the store, on a local disk", 1000 * GIB_IN_GB / 3.04, OURS),  # store.md
    ("From the store, in the page cache", 1000 * GIB_IN_GB / 19.0, OURS),  # store.md
    ("From the cache's tier in host memory", 1000 * GIB_IN_GB / 47.0, OURS),  # cache.md
    ("From another process on the GPU, by NIXL alone", 3.15, OTHER),  # handoff.md
    ("From another process on the GPU, by a hand-off", 1.96, OURS),  # handoff.md
]

labels, times_ms, colours = zip(*BARS, strict=True)
mpl.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "kvferry"})
figure = Figure((8.4, 3.0), layout="constrained")
figure.suptitle("Getting the KV of an 8,192-token prompt (1 GiB), for Llama-3.1-8B on one H200")
axes = figure.subplots()
bars = axes.barh(labels, times_ms, color=colours)
axes.bar_label(bars, [f"{ms:.0f}" if ms >= 10 else f"{ms:.1f}" for ms in times_ms], padding=3)
axes.set(xlabel="Milliseconds: lower is better. The blue bars are kvferry.", xmargin=0.1)
axes.invert_yaxis()
axes.spines[["top", "right"]].set_visible(False)
figure.savefig(Path(__file__).with_name("times.svg"), metadata={"Date": None})
