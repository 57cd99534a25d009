"""A picture of a searched tree."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from deadreckon.errors import InputError
from deadreckon.search.base import Found
from deadreckon.viz.canvas import COLOURS, new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def draw(
    found: Found, root: int = 0, *, names: Sequence[str] | None = None, most: int = 40
) -> "Figure":
    """The `most` visited nodes of one root's tree, from left to right, as a matplotlib figure.

    An edge is as wide as its visits, and shows its action (by `names`, if given) and its Q.
    A node shows its visits. Chance nodes are diamonds, and ends of episodes squares.
    """
    if not 0 <= root < len(found.visits):
        raise InputError(f"There is no root {root}: the search had {len(found.visits)}.")
    found = found.on_host()
    nodes, edges = found.tree.nodes[root], found.tree.edges[root]
    into = {n: edges[nodes[n]["parent"], nodes[n]["action"]] for n in range(1, len(nodes))}
    visits = {n: int(edge["visits"]) for n, edge in into.items() if edge["child"] == n}
    children = defaultdict(list)
    for n in sorted(visits, key=lambda n: -visits[n])[:most]:  # A parent outranks its children.
        children[int(nodes[n]["parent"])].append(n)
    visits[0] = int(found.visits[root].sum())
    places = _lay_out(children)

    depth, leaves = (max(place[axis] for place in places.values()) + 1 for axis in (0, 1))
    size = max(4.0, 1.25 * depth), max(2.5, 0.42 * leaves + 0.8)
    figure, axes = new_figure(
        f"Value {found.value[root]:.3g} after {visits[0]} simulations", "", "", size
    )
    axes.set_axis_off()
    axes.margins(0.25 / depth, 0.6 / leaves)
    axes.invert_yaxis()
    for n, (x, y) in places.items():
        shape = "s" if nodes[n]["discount"] == 0 else "D" if nodes[n]["chance"] else "o"
        axes.plot(x, y, shape, markersize=15, color=COLOURS[0], zorder=3)
        axes.text(
            x, y, str(visits[n]), color="white", fontsize=7, ha="center", va="center_baseline"
        )
        if n:
            parent, action = nodes[n]["parent"], nodes[n]["action"]
            line = [x - 1, x - 0.8, x], [places[parent][1], y, y]
            axes.plot(*line, color=COLOURS[5], linewidth=0.7 + 6 * visits[n] / visits[0])
            name = names[action] if names and not nodes[parent]["chance"] else action
            axes.text(x - 0.78, y - 0.18, f"{name}: {into[n]['q']:.3g}", size=7, parse_math=False)
    return figure


def _lay_out(children: dict[int, list[int]]) -> dict[int, tuple[int, int]]:
    """Each node's depth and row. A node shares a row with its most visited child."""
    places: dict[int, tuple[int, int]] = {}
    waiting, row = [(0, 0)], 0
    while waiting:
        node, depth = waiting.pop()
        places[node] = depth, row
        waiting += [(child, depth + 1) for child in reversed(children[node])]
        row += not children[node]
    return places
