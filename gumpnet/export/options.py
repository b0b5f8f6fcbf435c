"""The outputs requested in addition to a mask. All commands that produce a mask share these options."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from gumpnet.errors import UsageError

MIN_TRIANGLES = 100
PRINTABLE_TRIANGLES = 500_000


@dataclass(frozen=True, kw_only=True)
class Outputs:
    """The optional outputs of a mask. `printable`, `max_triangles` and `mirror` each imply `mesh`."""

    mesh: bool = False
    printable: bool = False
    max_triangles: int | None = None
    mirror: Literal["left", "right"] | None = None
    pieces: bool = False
    dicom_seg: bool = False
    rtstruct: bool = False
    preview: bool = False
    report: bool = False

    def __post_init__(self) -> None:
        if self.mirror not in (None, "left", "right"):
            raise UsageError(f'mirror must be "left" or "right", not "{self.mirror}".')
        if self.max_triangles is not None and self.max_triangles < MIN_TRIANGLES:
            raise UsageError(f"max_triangles must be at least {MIN_TRIANGLES}, not {self.max_triangles}.")

    @staticmethod
    def from_names(names: Iterable[str]) -> Outputs:
        """Return the outputs with these `names`, as a case record stores them. Other names are ignored."""
        settings_by_name = {name: settings for name, _, settings in (entry.partition("=") for entry in names)}
        settings = settings_by_name.get("mesh", settings_by_name.get("pieces", "")).split()
        return Outputs(
            mesh="mesh" in settings_by_name,
            printable="printable" in settings,
            max_triangles=int(settings[-1]) if settings else None,
            mirror="left"
            if "mirror_left" in settings_by_name
            else "right"
            if "mirror_right" in settings_by_name
            else None,
            pieces="pieces" in settings_by_name,
            dicom_seg="dicom_seg" in settings_by_name,
            rtstruct="rtstruct" in settings_by_name,
            preview="preview" in settings_by_name,
            report="report" in settings_by_name,
        )

    def keep_options(self, previous: Outputs) -> Outputs:
        """Return these outputs with the options that they had in `previous`, except those that are set anew."""
        styled = previous if self.has_meshes and not self.triangle_limit else self
        return replace(
            self,
            printable=styled.printable,
            max_triangles=styled.max_triangles,
            mirror=self.mirror or (previous.mirror if self.has_meshes else None),
            pieces=self.pieces or (self.report and previous.pieces),
        )

    @property
    def has_meshes(self) -> bool:
        """Whether any option requests meshes."""
        return bool(self.mesh or self.printable or self.max_triangles or self.mirror)

    @property
    def triangle_limit(self) -> int | None:
        """The maximum triangle count of a mesh, or None if there is no limit."""
        return self.max_triangles or (PRINTABLE_TRIANGLES if self.printable else None)

    @property
    def names(self) -> list[str]:
        """The output names as stored in a case record. Text after `=` is a setting that changes the same files."""
        settings = f"={'printable ' * self.printable}{self.triangle_limit}" if self.triangle_limit else ""
        meshes = {"mesh": self.has_meshes, f"mirror_{self.mirror}": self.mirror, "pieces": self.pieces}
        others = [name for name in ("dicom_seg", "rtstruct", "preview", "report") if getattr(self, name)]
        return [name + settings for name, is_requested in meshes.items() if is_requested] + others
