"""Track boxes across slices: drop isolated boxes, retain low-confidence ones on a track, and fill gaps."""

import bisect
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import fmean

from gumpnet.config.plans import Tracking
from gumpnet.initialization.boxes import Box, compute_intersection_over_minimum

_MIN_LINK_OVERLAP = 0.3


@dataclass(eq=False)
class _Node:
    index: int
    box: Box
    successors: list[_Node] = field(default_factory=list)
    predecessors: list[_Node] = field(default_factory=list)


def _link_nodes(nodes: dict[int, list[_Node]], max_distance: float) -> None:
    """Link each box to the overlapping boxes on the nearest later slice that has any. Tracks may branch."""
    indices = list(nodes)
    for position, index in enumerate(indices):
        next_indices = indices[position + 1 : max(position + 2, bisect.bisect_right(indices, index + max_distance))]
        for node in nodes[index]:
            for other_index in next_indices:
                node.successors = [
                    other
                    for other in nodes[other_index]
                    if other.box.class_index == node.box.class_index
                    and compute_intersection_over_minimum(other.box.corners, node.box.corners) >= _MIN_LINK_OVERLAP
                ]
                if node.successors:
                    break
            for other in node.successors:
                other.predecessors.append(node)


def _find_tracks(nodes: list[_Node]) -> list[list[_Node]]:
    tracks, visited = [], set()
    for root in nodes:
        if root not in visited:
            visited.add(root)
            track = [root]
            for node in track:
                neighbours = [other for other in node.successors + node.predecessors if other not in visited]
                visited.update(neighbours)
                track += neighbours
            tracks.append(track)
    return tracks


def _get_slice_range(track: list[_Node]) -> tuple[int, int]:
    return min(node.index for node in track), max(node.index for node in track)


def _get_confidences(track: list[_Node]) -> list[float]:
    return [node.box.confidence for node in track]


def _remove_distant_tracks(tracks: list[list[_Node]], max_span_slices: float) -> list[list[_Node]]:
    """Drop low-confidence tracks far from the main track of their class, such as a scapula detected as a hip bone."""
    by_total_confidence = sorted(tracks, key=lambda track: sum(_get_confidences(track)))
    main_by_class = {track[0].box.class_index: track for track in by_total_confidence}

    def is_distant(track: list[_Node]) -> bool:
        main = main_by_class[track[0].box.class_index]
        (first, last), (main_first, main_last) = _get_slice_range(track), _get_slice_range(main)
        is_disjoint = first > main_last or last < main_first
        is_far = max(last, main_last) - min(first, main_first) > max_span_slices
        return is_disjoint and is_far and max(_get_confidences(track)) < fmean(_get_confidences(main))

    return [track for track in tracks if not is_distant(track)]


def track_boxes(
    detections: Mapping[int, list[Box]], slice_mm: float, confidence: float, plan: Tracking
) -> list[list[Box]]:
    """Return boxes for every slice, given the `detections` on some slices, which are `slice_mm` apart.

    The keys of `detections` ascend from the first slice to the last. A track needs boxes that reach `confidence`.
    """
    indices = list(detections)
    nodes = {index: [_Node(index, box) for box in boxes] for index, boxes in detections.items()}
    step = indices[1] - indices[0] if indices[1:] else 1
    _link_nodes(nodes, step + plan.longest_gap_mm / slice_mm)
    boxes: list[list[Box]] = [[] for _ in range(indices[-1] + 1)]
    min_confident_count = min(plan.fewest_sure_boxes, 1 + len(indices) // 8)  # Short scans need fewer.
    tracks = _find_tracks([node for slice_nodes in nodes.values() for node in slice_nodes])
    if plan.longest_span_mm:
        tracks = _remove_distant_tracks(tracks, plan.longest_span_mm / slice_mm)
    for track in tracks:
        first, last = _get_slice_range(track)
        touches_scan_end = first == 0 or last == indices[-1]
        is_long = (last - first + step) * slice_mm >= plan.shortest_track_mm or touches_scan_end
        if not is_long or sum(node.box.confidence >= confidence for node in track) < min_confident_count:
            continue
        for node in track:
            boxes[node.index].append(node.box)
            for other in node.successors:
                for index in range(node.index + 1, other.index):
                    fraction = (index - node.index) / (other.index - node.index)
                    corners = (1 - fraction) * node.box.corners + fraction * other.box.corners
                    min_confidence = min(node.box.confidence, other.box.confidence)
                    boxes[index].append(
                        Box(node.box.class_index, corners, min_confidence, bridges_gap=index in detections)
                    )
            # A track ends somewhere among the slices that the detector skipped; the level sets locate the end.
            skipped = [*range(node.index + 1, node.index + step)] * (not node.successors)
            skipped += [*range(node.index - step + 1, node.index)] * (not node.predecessors)
            for index in skipped:
                if 0 <= index < len(boxes) and index not in detections:
                    boxes[index].append(node.box)
    return boxes
