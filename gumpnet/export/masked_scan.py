"""A scan with a mask from any source, and the intermediate results that its outputs share."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from nibabel.affines import from_matvec

from gumpnet.data.labels import Labels, apply_lookup_table, count_values
from gumpnet.errors import GumpError
from gumpnet.export.components import Patch, extract_class_patch, extract_components
from gumpnet.export.measurements import ConnectedComponent, Measurement, measure_classes
from gumpnet.export.options import Outputs
from gumpnet.imaging.intensity import compute_display_window
from gumpnet.imaging.io.label_volumes import MAX_LABEL_VALUE
from gumpnet.imaging.volume import LPS_TO_RAS, Volume

if TYPE_CHECKING:
    from trimesh import Trimesh

LevelSetProvider = Callable[[int, tuple[slice, ...]], np.ndarray]
"""Returns phi, from -1 to 1, for a class index and an extent of the scan."""


class MaskedScan:
    """A scan and `label_indices` on its grid. If `level_set` is given, meshes use it for subvoxel accuracy.

    Where `fragment_values` is positive, each of its values is one component, whether or not it is connected.
    """

    def __init__(
        self,
        scan: Volume,
        label_indices: np.ndarray,
        labels: Labels,
        measurements: Sequence[Measurement] | None = None,
        window: tuple[float, float] | None = None,
        level_set: LevelSetProvider | None = None,
        fragment_values: np.ndarray | None = None,
    ) -> None:
        self.scan, self.label_indices, self.labels = scan, label_indices, labels
        self.measurements: Sequence[Measurement] = (
            measure_classes(scan, label_indices, labels, {}) if measurements is None else measurements
        )
        self._window, self._level_set = window, level_set
        self._meshes: dict[tuple[int, bool, int | None], Trimesh] = {}
        self._fragment_ids = {} if fragment_values is None else self._number_fragments(fragment_values)
        self.measurements = [
            m.model_copy(update={"pieces": int(self._fragment_ids[n].max())}) if n in self._fragment_ids else m
            for n, m in enumerate(self.measurements)
        ]

    def _number_fragments(self, fragment_values: np.ndarray) -> dict[int, np.ndarray]:
        """Return consecutive fragment IDs in the patch of each class that has fragments, by class index."""
        ids_by_class = {}
        for index, patch in self.patches.items():
            values = fragment_values[patch.extent] * patch.binary_mask
            if present := list(count_values(values)):
                table = np.zeros(MAX_LABEL_VALUE + 1, np.uint16)
                table[present] = np.arange(1, len(present) + 1)
                ids_by_class[index] = apply_lookup_table(values, table)
        return ids_by_class

    @cached_property
    def patches(self) -> dict[int, Patch]:
        """The patch of each class that is present, by class index."""
        patches = {
            index: extract_class_patch(self.label_indices, self.labels, index)
            for index in range(len(self.labels.classes))
        }
        return {index: patch for index, patch in patches.items() if patch}

    @cached_property
    def components(self) -> list[tuple[ConnectedComponent, Patch]]:
        """The connected components of all classes, each with its patch."""
        if (count := sum(m.pieces for m in self.measurements)) > MAX_LABEL_VALUE:
            raise GumpError(
                f"its mask has {count:,} connected components, and a label file holds at most {MAX_LABEL_VALUE:,}. "
                "Remove the noise from the mask, or omit --pieces."
            )
        components: list[tuple[ConnectedComponent, Patch]] = []
        for index, patch in self.patches.items():
            components += extract_components(
                self.scan, patch, self.labels.names[index], len(components) + 1, self._fragment_ids.get(index)
            )
        return components

    def build_component_mask(self, class_names: Sequence[str]) -> Volume:
        """Return a mask in which each component of the classes `class_names` has its own value."""
        values = np.zeros(self.label_indices.shape, np.min_scalar_type(len(self.components)), order="F")
        for component, patch in self.components:
            if component.name in class_names:
                np.copyto(values[patch.extent], component.value, where=patch.binary_mask)
        return Volume(values, self.scan.grid)

    def get_mesh(self, class_index: int, outputs: Outputs) -> Trimesh:
        """Return the cached mesh of `class_index`, built with the mesh settings of `outputs`."""
        if class_index not in self.patches:
            raise GumpError(f'"{self.labels.names[class_index]}" was not found in the scan, so it has no surface.')
        key = class_index, outputs.printable, outputs.triangle_limit
        if key not in self._meshes:
            self._meshes[key] = self._build_mesh(class_index, self.patches[class_index], outputs)
        return self._meshes[key]

    def get_component_mesh(self, component: ConnectedComponent, patch: Patch, outputs: Outputs) -> Trimesh:
        """Return the mesh of `component`, whose voxels are in `patch`."""
        index = self.labels.names.index(component.name)
        is_whole_class = self.measurements[index].pieces == 1
        return self.get_mesh(index, outputs) if is_whole_class else self._build_mesh(index, patch, outputs)

    def get_mirrored_mesh(self, class_index: int, outputs: Outputs) -> Trimesh:
        """Return the mesh of `class_index`, mirrored and registered to the contralateral class if that is present."""
        from gumpnet.export.printable_meshes import mirror_mesh

        if not self.scan.grid.oriented:
            raise GumpError("the scan has no orientation, so the midsagittal plane is unknown.")
        contralateral_index, grid = self.labels.get_contralateral_classes().get(class_index, -1), self.scan.grid
        centre_lps_mm = LPS_TO_RAS[:3, :3] @ grid.to_ras_mm((np.array(grid.shape) - 1) / 2)
        contralateral_mesh = (
            self.get_mesh(contralateral_index, outputs) if contralateral_index in self.patches else None
        )
        return mirror_mesh(self.get_mesh(class_index, outputs), contralateral_mesh, centre_lps_mm[0])

    def _build_mesh(self, class_index: int, patch: Patch, outputs: Outputs) -> Trimesh:
        from gumpnet.export.meshes import compute_smooth_phi, extract_surface_mesh
        from gumpnet.export.printable_meshes import build_printable_mesh, simplify_mesh

        affine = self.scan.grid.voxel_to_ras_mm @ from_matvec(np.eye(3), patch.corner)
        if outputs.printable:
            mesh = build_printable_mesh(patch.binary_mask, affine)
        else:
            phi = (
                self._level_set(class_index, patch.extent) if self._level_set else compute_smooth_phi(patch.binary_mask)
            )
            mesh = extract_surface_mesh(patch.binary_mask, phi, affine)
        return simplify_mesh(mesh, outputs.triangle_limit) if outputs.triangle_limit else mesh

    @cached_property
    def display_window(self) -> tuple[float, float]:
        """The intensity window in which figures show the scan."""
        means = [m.mean_intensity for m in self.measurements if m.mean_intensity is not None]
        return self._window or compute_display_window(self.scan.voxels, min(means, default=0))

    @cached_property
    def preview_png(self) -> bytes:
        """The preview figure as PNG data."""
        from gumpnet.export.figures import render_preview_png

        return render_preview_png(self.scan, self.label_indices, self.display_window, self.labels)
