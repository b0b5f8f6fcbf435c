"""The HTTP routes of one case, which is addressed by its index in `Worklist.cases`.

The query parameter `tab` identifies the browser tab, and `seen` is the last revision that it has shown to the user.
"""

from collections.abc import Callable
from typing import Any

import flask
import numpy as np
from pydantic import NonNegativeInt

from gumpnet.errors import GumpError
from gumpnet.files import Record
from gumpnet.imaging.orientation import CanonicalOrientation, Plane
from gumpnet.review import case_writer, decisions, views
from gumpnet.review.edits import DrawEdit, EditRequest
from gumpnet.review.journal import Step
from gumpnet.review.previews import Preview
from gumpnet.review.routes import JsonResponse, get_tab_id, parse_request
from gumpnet.review.state import CaseReview
from gumpnet.review.surface import serialize_surface
from gumpnet.review.worklist import Worklist

_SLICE_PATH = "/<any(axial, coronal, sagittal):plane>/<int:index>"


class _ApproveRequest(Record):
    plane: Plane | None = None
    """The plane of `index`. None means the main plane."""
    index: NonNegativeInt | None = None
    is_approved: bool = True


class _DismissRequest(Record):
    label: str
    first: int
    last: int


def _to_binary_response(content: bytes) -> flask.Response:
    return flask.Response(content, mimetype="application/octet-stream")


def _get_orientation(review: CaseReview, plane: Plane, index: int) -> CanonicalOrientation:
    orientation = CanonicalOrientation.from_grid(review.grid, plane)
    if index >= orientation.shape[0]:
        flask.abort(404)
    return orientation


def _get_slice(voxels: np.ndarray, review: CaseReview, plane: Plane, index: int) -> np.ndarray:
    return _get_orientation(review, plane, index).get_view(voxels)[index]


def _describe_unseen_slices(review: CaseReview, indices: list[int]) -> str:
    return f"Another tab, another program or a new draft has changed the mask on {review.describe_slices(indices)}."


def _get_status(worklist: Worklist, review: CaseReview) -> JsonResponse:
    """Return the status for the requesting tab. Its `revision` does not advance past a change that it has not shown."""
    log, tab_id = worklist.revision_logs[review.case.name], get_tab_id()
    seen = flask.request.args.get("seen", log.latest, int)
    unseen = log.find_unseen_slices(tab_id, seen)
    return views.get_status(review) | {
        "canUndo": worklist.tabs.find_undo_entry(review.journal, tab_id) is not None,
        "canRedo": worklist.tabs.find_redo_entry(review.journal, tab_id) is not None,
        "revision": seen if unseen else log.latest,
        "latestRevision": log.latest,
        "unseen": unseen,
        "unseenMessage": _describe_unseen_slices(review, unseen) if unseen else "",
    }


def _require_seen(worklist: Worklist, review: CaseReview) -> None:
    log, seen = worklist.revision_logs[review.case.name], flask.request.args.get("seen", 0, int)
    if unseen := log.find_unseen_slices(get_tab_id(), seen):
        raise GumpError(f"Not applied. {_describe_unseen_slices(review, unseen)} Press Show, check it, and try again.")


def _move_in_history(worklist: Worklist, review: CaseReview, action: str) -> JsonResponse:
    find_entry = worklist.tabs.find_undo_entry if action == "undo" else worklist.tabs.find_redo_entry
    entry = find_entry(review.journal, get_tab_id())
    if isinstance(entry, Step):  # This keeps all other edits, so it needs no revision check.
        review.toggle_step(entry)
        plane, index = entry.edit.plane, entry.edit.index
        if plane == review.journal.plane and entry.slices and index not in entry.slices:
            index = entry.slices[len(entry.slices) // 2]
        slices = review.describe_slices(entry.slices) if entry.slices else review.describe_slices([index], plane)
        message = f"{'Undid' if action == 'undo' else 'Redid'} the edit of {slices}."
        return {"plane": plane, "index": index, "message": message}
    _require_seen(worklist, review)
    if entry is None:
        return {"message": f"This tab has nothing to {action}."}
    position: dict[str, Any] = {} if entry.index is None else {"plane": review.journal.plane, "index": entry.index}
    return position | {"message": " ".join(decisions.toggle_decision(review, entry))}


def create_case_routes(worklist: Worklist) -> flask.Blueprint:
    """Create the routes that read or change one case of `worklist`."""
    cases, tabs = worklist.cases, worklist.tabs
    routes = flask.Blueprint("case", __name__, url_prefix=f"/cases/<int(max={len(cases) - 1}):case_index>")
    preview_by_tab: dict[str, tuple[int, Preview]] = {}

    @routes.before_request
    def record_request() -> None:
        tabs.record_request(get_tab_id())

    def modify_case(
        case_index: int, action: Callable[[CaseReview], JsonResponse], *, check_revision: bool = True
    ) -> JsonResponse:
        """Run `action` under the case's lock. With `check_revision`, reject a tab that has not shown every change."""
        with worklist.lock_review(cases[case_index]) as review:
            if check_revision:
                _require_seen(worklist, review)
            previous = review.journal
            try:
                response = action(review)
                discarded = tabs.filter_entries(review.journal.undone, get_tab_id())
                if discarded and review.journal.next_sequence > previous.next_sequence:  # A new entry ends Redo.
                    review.update_journal(undone=tuple(e for e in review.journal.undone if e not in discarded))
            finally:
                worklist.revision_logs[review.case.name].record_changes(review, get_tab_id())
            return response | {"status": _get_status(worklist, review)}

    @routes.get("/overview")
    def get_overview(case_index: int) -> JsonResponse:
        with worklist.lock_review(cases[case_index]) as review:
            return views.get_overview(review) | {"status": _get_status(worklist, review)}

    @routes.get("/status")
    def get_status(case_index: int) -> JsonResponse:
        with worklist.lock_review(cases[case_index]) as review:
            return _get_status(worklist, review)

    @routes.post("/prefetch")
    def prefetch_case(case_index: int) -> JsonResponse:
        worklist.prefetch_case(cases[case_index])
        return {}

    @routes.get(f"{_SLICE_PATH}/pixels/<int:channel>")
    def get_pixels(case_index: int, plane: Plane, index: int, channel: int) -> flask.Response:
        review = worklist.get_review(cases[case_index])
        if channel >= len(review.channels):
            flask.abort(404)
        pixels = _get_slice(review.channels[channel].voxels, review, plane, index)
        return _to_binary_response(pixels.astype("<f4").tobytes())

    @routes.get(f"{_SLICE_PATH}/mask")
    def get_mask(case_index: int, plane: Plane, index: int) -> flask.Response:
        review = worklist.get_review(cases[case_index])
        return _to_binary_response(_get_slice(review.layers.label_indices, review, plane, index).tobytes())

    @routes.get(f"{_SLICE_PATH}/preview")
    def get_preview(case_index: int, plane: Plane, index: int) -> flask.Response:
        previewed_index, preview = preview_by_tab.get(get_tab_id(), (None, None))
        if preview is None or previewed_index != case_index:
            flask.abort(404)
        orientation = _get_orientation(worklist.get_review(cases[case_index]), plane, index)
        return _to_binary_response(preview.render_slice(orientation, index).tobytes())

    @routes.get(f"{_SLICE_PATH}/<any(evolution, edges):kind>")
    def get_model_output(case_index: int, plane: Plane, index: int, kind: str) -> JsonResponse | flask.Response:
        review = worklist.get_review(cases[case_index])
        if plane != review.assistant.plane or index >= CanonicalOrientation.from_grid(review.grid, plane).shape[0]:
            flask.abort(404)
        if kind == "edges":
            return _to_binary_response(review.assistant.compute_edge_function(index, review.edits).tobytes())
        return review.assistant.trace_evolution(index, review.edits)

    @routes.get("/surface")
    def get_surface(case_index: int) -> flask.Response:
        review = worklist.get_review(cases[case_index])
        return _to_binary_response(serialize_surface(review.layers.label_indices, review.grid))

    @routes.post("/preview")
    def preview_edit(case_index: int) -> JsonResponse:
        def create_preview(review: CaseReview) -> JsonResponse:
            preview = Preview(review, parse_request(EditRequest).edit)
            preview_by_tab[get_tab_id()] = case_index, preview
            return {"preview": {"slices": preview.slices, "message": preview.message}}

        return modify_case(case_index, create_preview)

    @routes.post("/edit")
    def apply_edit(case_index: int) -> JsonResponse:
        edit = parse_request(EditRequest).edit
        preview_by_tab.pop(get_tab_id(), None)
        check = not isinstance(edit, DrawEdit)  # A drawing does not replace, undo or approve other changes.
        return modify_case(
            case_index, lambda review: {"message": review.apply_edit(edit, get_tab_id())}, check_revision=check
        )

    @routes.post("/<any(undo, redo):action>")
    def undo_or_redo(case_index: int, action: str) -> JsonResponse:
        return modify_case(case_index, lambda review: _move_in_history(worklist, review, action), check_revision=False)

    @routes.post("/fine")
    def dismiss_slices(case_index: int) -> JsonResponse:
        def record_dismissal(review: CaseReview) -> JsonResponse:
            body = parse_request(_DismissRequest)
            messages = decisions.dismiss_slices(review, body.label, body.first, body.last, get_tab_id())
            return {"message": " ".join(messages)}

        return modify_case(case_index, record_dismissal)

    @routes.post("/save")
    def save_case(case_index: int) -> JsonResponse:
        return modify_case(case_index, lambda review: {"message": " ".join(case_writer.save_case(review))})

    @routes.post("/approve")
    def set_approval(case_index: int) -> JsonResponse:
        def record_approval(review: CaseReview) -> JsonResponse:
            body, main_plane = parse_request(_ApproveRequest), review.journal.plane
            if body.index is not None and body.plane not in (None, main_plane):
                raise GumpError(
                    f"Nothing was approved: the view is {body.plane}, but {review.case.name} is approved in "
                    f"{main_plane} slices. Enlarge the {main_plane} view."
                )
            _get_orientation(review, main_plane, body.index or 0)
            return {"message": " ".join(decisions.set_approval(review, body.index, body.is_approved, get_tab_id()))}

        return modify_case(case_index, record_approval)

    return routes
