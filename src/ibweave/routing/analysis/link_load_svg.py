"""Renders link load as SVG: a tree by levels, and any other topology on a circle."""

from collections.abc import Iterator
from html import escape

import numpy as np

from ibweave.fabric.model import NONE, Fabric
from ibweave.routing.analysis.engine_comparison import compute_link_loads
from ibweave.routing.model.destinations import estimate_traffic
from ibweave.routing.model.result import RoutingResult
from ibweave.routing.model.switch_graph import SwitchGraph, get_link_ports
from ibweave.util.arrays import Floats, Ints

WIDTH = 1200
MARGIN = 50
TOP = 150
LEVEL_HEIGHT = 220
LABEL_SPACE = 90
MAX_LABELS = 80  # per row; twice as many on a circle
MAX_TOOLTIPS = 200
# Load relative to the mean of the used links: upper limit, legend label, color and relative stroke width.
BANDS = (
    (0.0, "unused", "#c9ced6", 1),
    (0.75, "under 75%", "#8fb8de", 1),
    (1.25, "about the mean", "#3f7fbf", 1),
    (1.5, "over 125%", "#e8b030", 1.5),
    (2.0, "over 150%", "#e4701e", 2),
    (np.inf, "over 200%", "#c0182c", 3),
)


def render_link_loads(fabric: Fabric, routes: RoutingResult) -> str:
    graph = routes.graph
    load = compute_link_loads(routes)
    traffic = estimate_traffic(fabric, graph, routes.destinations)
    is_tree = traffic.is_layered and traffic.is_leaf.any()
    points, angles, height = _lay_out_levels(graph, traffic.is_leaf.nonzero()[0]) if is_tree else _lay_out_circle(graph)
    links = np.nonzero(graph.remote_switch > np.arange(len(load))[:, None])
    pair_counts = np.maximum(load, graph.get_reverse_values(load))[links]
    ports = get_link_ports(fabric, *links)
    relative_load = pair_counts / fabric.get_link_gbps(ports)
    bands = np.searchsorted(
        [band[0] for band in BANDS],
        relative_load / (relative_load[relative_load > 0].mean() if relative_load.any() else 1),
    )
    segments = np.hstack([points[links[0]], points[graph.remote_switch[links]]]).tolist()
    strokes = [f"M{x:.1f} {y:.1f}L{x2:.1f} {y2:.1f}" for x, y, x2, y2 in segments]

    elements = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif">',
        f'<rect width="{WIDTH}" height="{height}" fill="#fff"/>',
        *_render_heading(routes.engine, pair_counts, bands),
    ]
    thickness = np.clip(20 / np.sqrt(len(strokes) + 1), 0.1, 1.5)
    for band, (_, _, color, weight) in enumerate(BANDS):
        band_links = np.flatnonzero(bands == band).tolist()
        stroke_width = max(thickness * weight, weight * min(1, 3 / np.sqrt(len(band_links) + 1)))
        elements.append(f'<g fill="none" stroke="{color}" stroke-width="{stroke_width:.2f}">')
        if len(band_links) > MAX_TOOLTIPS:
            elements += (f'<path d="{strokes[i]}"/>' for i in band_links)
        else:
            titles = (escape(f"{fabric.format_link(ports[i])}: {pair_counts[i]:,} pairs") for i in band_links)
            elements += (
                f'<path d="{strokes[i]}"><title>{title}</title></path>'
                for i, title in zip(band_links, titles, strict=True)
            )
        elements.append("</g>")
    return "\n".join([*elements, *_render_switches(fabric, graph, points, angles), "</svg>\n"])


def _render_heading(engine: str, pair_counts: Ints, bands: Ints) -> Iterator[str]:
    yield f'<text x="{MARGIN}" y="36" font-size="20">Load of {len(pair_counts):,} ISLs ({engine})</text>'
    yield (
        f'<text x="{MARGIN}" y="58" font-size="13" fill="#5b6675">CA pairs in the busier direction, divided by '
        f"link rate, relative to the mean. Maximum CA pairs: {pair_counts.max(initial=0):,}.</text>"
    )
    for band, (_, label, color, _) in enumerate(BANDS):
        x = MARGIN + band * 185
        yield f'<rect x="{x}" y="74" width="18" height="8" fill="{color}"/>'
        yield f'<text x="{x + 24}" y="83" font-size="12">{label}: {np.count_nonzero(bands == band):,}</text>'


def _render_switches(fabric: Fabric, graph: SwitchGraph, points: Floats, angles: Floats) -> Iterator[str]:
    for switch in np.flatnonzero(graph.component != NONE).tolist():
        x, y = points[switch]
        angle = angles[switch]
        name = fabric.format_node(fabric.switches[switch])
        has_label = not np.isnan(angle)
        yield f'<circle cx="{x:.1f}" cy="{y:.1f}" r="{5 if has_label else 1.5}"><title>{escape(name)}</title></circle>'
        if has_label:
            is_flipped = abs(angle) > 90  # keeps the label upright
            yield (
                f'<text transform="translate({x:.1f} {y:.1f}) rotate({angle + 180 * is_flipped:.0f})" y="3.5" '
                f'x="{-9 if is_flipped else 9}" text-anchor="{"end" if is_flipped else "start"}" font-size="10" '
                f'stroke="#fff" stroke-width="3" paint-order="stroke">{escape(name.removeprefix("MF0;")[:12])}</text>'
            )


def _lay_out_levels(graph: SwitchGraph, is_leaf: Ints) -> tuple[Floats, Floats, int]:
    """Return the switch positions, label angles (NaN for no label) and image height. Parents are above children."""
    level = graph.compute_distances(is_leaf)
    level[(level == NONE) & (graph.component != NONE)] = 0
    points = np.zeros((len(level), 2))
    angles = np.full(len(level), np.nan)
    top_level = int(level.max())
    for height in range(top_level + 1):
        row = np.flatnonzero(level == height)
        below = graph.is_linked[row] & (level[graph.remote_switch[row]] < height)
        center = (points[graph.remote_switch[row], 0] * below).sum(axis=1) / below.sum(axis=1).clip(1)
        first_parent = np.where(graph.is_linked[row] & ~below, graph.remote_switch[row], len(level)).min(axis=1)
        row = row[np.argsort(center if height else first_parent, kind="stable")]
        points[row, 0] = MARGIN + (WIDTH - 2 * MARGIN) * (np.arange(len(row)) + 0.5) / len(row)
        points[row, 1] = TOP + LABEL_SPACE // 2 + (top_level - height) * LEVEL_HEIGHT
        angles[row] = np.nan if len(row) > MAX_LABELS else -90 if height else 90
    return points, angles, TOP + top_level * LEVEL_HEIGHT + 2 * LABEL_SPACE


def _lay_out_circle(graph: SwitchGraph) -> tuple[Floats, Floats, int]:
    """Arrange the switches by GUID, which tends to follow the racks."""
    switch_count = len(graph.guid)
    radius = WIDTH // 3
    angles = np.argsort(np.argsort(graph.guid)) * 360 / max(switch_count, 1) - 180
    center = np.array([WIDTH / 2, TOP + LABEL_SPACE // 2 + radius])
    points = center + radius * np.column_stack([np.cos(np.radians(angles)), np.sin(np.radians(angles))])
    return points, angles + (np.nan if switch_count > 2 * MAX_LABELS else 0), TOP + 2 * (radius + LABEL_SPACE)
