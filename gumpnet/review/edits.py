"""The edits that the page can request. Slice indices are canonical, and points are (x, y) in native pixels."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt

from gumpnet.files import Record
from gumpnet.imaging.orientation import Plane

_Coordinate = Annotated[float, Field(ge=-1e6, le=1e6)]
Point = tuple[_Coordinate, _Coordinate]
Corners = tuple[int, int, int, int]


class _SliceEdit(Record):
    plane: Plane
    index: NonNegativeInt
    visible_label: str | None = Field(default=None, exclude_if=lambda label: label is None)
    """The only label that the page shows, if it hides the others. The edit then changes no other."""


class DrawEdit(_SliceEdit):
    """A brush path, a lasso polygon, or a scribble (`stroke`), which is a brush path that is propagated in 3D."""

    tool: Literal["stroke", "brush", "lasso"]
    label: str
    erase: bool = False
    points: tuple[Point, ...] = Field(min_length=1)
    radius_mm: Annotated[float, Field(gt=0, le=100_000)] = 1


class RemoveComponentEdit(_SliceEdit):
    """The removal of the connected component at `point`."""

    tool: Literal["remove_piece"]
    point: Point


class SliceRangeEdit(_SliceEdit):
    """An edit of the slices from `index` to `last`, inclusive."""

    last: NonNegativeInt


class ClassRangeEdit(SliceRangeEdit):
    """The removal (`clear`) or interpolation (`fill`) of the class `label` in a slice range."""

    tool: Literal["clear", "fill"]
    label: str


class RevertEdit(SliceRangeEdit):
    """The reset of a slice range to the model's prediction, or to the draft if there is no model."""

    tool: Literal["give_back"]


class BoxEdit(_SliceEdit):
    """All boxes of one class on one slice. Empty `boxes` mark the class as absent there."""

    tool: Literal["boxes"] = "boxes"
    label: str
    boxes: tuple[Corners, ...]


Edit = DrawEdit | RemoveComponentEdit | ClassRangeEdit | RevertEdit | BoxEdit


class EditRequest(Record):
    """The body of a request to the edit route."""

    edit: Edit = Field(discriminator="tool")
