"""The README's chart."""


def draw(results, path):
    """`results` gives each reader's shares of local speed; the first two are for photos, cold and warm."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8.5, 0.8 + 0.3 * len(results)), layout="constrained", facecolor="white")
    names = [name.replace("`", "") for name in results]
    colours = ["#0b6e4f" if "steadyfs" in name else "#a0a7ad" for name in names]
    for column, axes in enumerate(figure.subplots(1, 2, sharey=True)):
        bars = axes.barh(names, [shares[column] for shares in results.values()], color=colours)
        axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=9)
        axes.set(title=("First epoch", "Later epochs")[column], xlim=(0, 1.2), xticks=[0, 0.5, 1])
        axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    figure.supxlabel("Share of local-disk speed: 100 kB photos, 2 workers, 2 ms a round trip", fontsize=10)
    figure.savefig(path, dpi=110)
