"""Voxels that a user has set, as stored in a boxes file. They override the model and post-processing."""

from typing import Annotated

import numpy as np
from pydantic import Field, PositiveInt

from gumpnet.data.labels import Labels
from gumpnet.errors import GumpError
from gumpnet.files import Record
from gumpnet.imaging.io.reader import prefix_errors


class UserVoxels(Record):
    """Run-length encoded label values in a scan of `shape`."""

    shape: tuple[PositiveInt, PositiveInt, PositiveInt]
    runs_by_value: dict[
        Annotated[int, Field(ge=0, le=65535)],
        Annotated[str, Field(pattern=r"^[0-9]{1,12}\+[0-9]{1,12}( [0-9]{1,12}\+[0-9]{1,12})*$")],
    ]
    """Each run is FIRST+COUNT. Flat voxel indices are zero-based, in storage order, with i varying fastest."""

    @staticmethod
    def from_flat_indices(shape: tuple[int, ...], flat_indices: np.ndarray, values: np.ndarray) -> UserVoxels:
        """Encode the label `values` at the ascending `flat_indices` of a scan of `shape`."""
        runs = {}
        for value in np.unique(values).tolist():
            indices = flat_indices[values == value]
            run_starts = np.flatnonzero(np.diff(indices, prepend=-2) != 1)
            counts = np.diff(run_starts, append=len(indices))
            runs[value] = " ".join(map("{}+{}".format, indices[run_starts].tolist(), counts.tolist(), strict=True))
        return UserVoxels.model_validate({"shape": shape, "runs_by_value": runs})

    def apply_to(self, label_indices: np.ndarray, labels: Labels) -> None:
        """Write the voxels into `label_indices`, which must be in Fortran order."""
        with prefix_errors("the boxes file"):
            if label_indices.shape != self.shape:
                raise GumpError(
                    f"its voxels are for a scan of shape {self.shape}, not {label_indices.shape}. Pass that scan."
                )
            for value in self.runs_by_value:
                label_indices.T.reshape(-1)[self.get_flat_indices(value)] = labels.to_label_indices(
                    np.full((1, 1, 1), value)
                ).item()

    def get_flat_indices(self, value: int) -> np.ndarray:
        """Decode the runs of the label `value`."""
        run_starts, counts = np.array(self.runs_by_value[value].replace("+", " ").split(), np.int64).reshape(-1, 2).T
        if max((run_starts + counts).max(), counts.sum()) > np.prod(self.shape):
            raise GumpError(f"the runs of the value {value} extend past the last voxel. Correct them.")
        return np.repeat(run_starts - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
