"""The findings as a table and as a picture."""

from matplotlib.figure import Figure

SHOWN = 12
BLUE, GREY, RED = "#1f6fb2", "#b4bac2", "#c8372d"


def print_tables(labels, before, after, seconds):
    print(f"\n{'image':>5}{'label':>8}{'read as':>10}{'gradient norm':>16}")
    for i in after.norms.topk(5).indices.tolist():
        print(f"{i:>5}{labels[i]:>8}{after.guesses[i]:>10}{after.norms[i]:>16.2f}")
    print(f"{'median of all':<23}{after.norms.median():>16.2f}")

    print(f"\n{'':<14}{'signal to noise':>22}{'curvature':>22}\n{'layer':<14}" + f"{'untrained':>13}{'trained':>9}" * 2)
    for name in after.curvature:
        ratios = f"{before.signal_to_noise[name]:>13.4f}{after.signal_to_noise[name]:>9.4f}"
        print(f"{name:<14}{ratios}{before.curvature[name]:>13.2f}{after.curvature[name]:>9.2f}")

    print(f"\n{'step':<14}{'ms':>8}{'× plain':>10}")
    for name, time in seconds.items():
        print(f"{name:<14}{1000 * time:>8.1f}{time / seconds['plain step']:>10.2f}")


def draw(images, labels, before, after, seconds):
    figure = Figure(figsize=(12, 7), layout="constrained")
    figure.get_layout_engine().set(w_pad=0.07, h_pad=0.06)
    hard, easy, panels = figure.subfigures(3, height_ratios=[1, 1, 2.1], hspace=0.04)
    order = after.norms.argsort(descending=True)
    _gallery(hard, "The training images with the largest gradient norms", order[:SHOWN], images, labels, after)
    _gallery(easy, "Those with the smallest (label above, norm below)", order[-SHOWN:], images, labels, after)

    noise, curvature, cost = panels.subplots(1, 3)
    _by_layer(noise, before.signal_to_noise, after.signal_to_noise)
    _label(noise, "Gradient signal to noise", "‖mean gradient‖² / variance over images")
    _by_layer(curvature, before.curvature, after.curvature)
    _label(curvature, "Curvature", "trace of the Gauss-Newton block")
    curvature.legend(loc="upper right", ncols=2, handletextpad=0, columnspacing=0.5, borderaxespad=0)

    ratios = [time / seconds["plain step"] for time in seconds.values()]
    cost.bar_label(cost.barh(list(seconds), ratios, color=[GREY] + [BLUE] * (len(ratios) - 1)), fmt="%.1f×", padding=3)
    cost.margins(x=0.2)
    _label(cost, "Cost on this machine", "time as a multiple of a plain step")
    return figure


def _gallery(figure, title, chosen, images, labels, findings):
    figure.suptitle(title, x=0.005, ha="left", weight="bold")
    for ax, i in zip(figure.subplots(1, len(chosen)), chosen):
        ax.imshow(images[i, 0].numpy(), cmap="gray_r")
        ax.set(xticks=[], yticks=[], xlabel=f"{findings.norms[i]:.3g}")
        if findings.guesses[i] == labels[i]:
            ax.set_title(f"{labels[i]}", size=10)
        else:
            ax.set_title(f"{labels[i]}, read as {findings.guesses[i]}", size=10, color=RED)
        ax.spines[:].set_color(GREY)


def _by_layer(ax, before, after):
    layers = list(after)
    ax.hlines(layers, list(before.values()), list(after.values()), color=GREY, linewidth=1)
    ax.plot(list(before.values()), layers, "o", color=GREY, label="untrained")
    ax.plot(list(after.values()), layers, "o", color=BLUE, label="trained")
    ax.set_xlim(left=0)


def _label(ax, title, quantity):
    ax.set_title(title, loc="left", weight="bold")
    ax.set_xlabel(quantity)
    ax.invert_yaxis()
    ax.spines[["top", "right"]].set_visible(False)
