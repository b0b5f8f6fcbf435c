"""Scans and atlases on a working grid: cropped to the body, downsampled for speed, and intensity-normalized."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from gumpnet.atlas.sampling_grids import SamplingGrid
from gumpnet.data.labels import Labels
from gumpnet.errors import GumpError
from gumpnet.imaging.intensity import apply_window, compute_percentile_window, sample_voxels
from gumpnet.imaging.volume import Grid, Volume, find_nonzero_extent

WORKING_VOXELS = 200_000
CONTRAST_BLUR_VOXELS = 4
_NOISE_VARIANCE = 0.003
_CT_WINDOW_HU = (-250.0, 750.0)
_BODY_THRESHOLD = 0.12
_BODY_MEAN_INTENSITY = 0.5
_VOXELS_PER_SLAB = 1 << 22


@dataclass(frozen=True, eq=False)
class WorkingScan:
    """A normalized scan on its working grid."""

    grid: SamplingGrid
    image: Tensor
    """(channel, i, j, k)"""

    @property
    def voxel_mm(self) -> float:
        """The spacing of the finest axis that has more than one voxel."""
        return float(min(mm for mm, size in zip(self.grid.spacing_mm, self.grid.shape, strict=True) if size > 1))

    @property
    def is_flat(self) -> bool:
        """Whether the scan is a single slice."""
        return min(self.grid.shape) == 1

    def to(self, device: torch.device) -> WorkingScan:
        """Return the scan on `device`."""
        return WorkingScan(self.grid, self.image.to(device))

    @cached_property
    def contrast(self) -> Tensor:
        """The image normalized by its local mean and deviation, which is robust to bias and to diseased tissue."""
        blur = self.grid.create_blur(CONTRAST_BLUR_VOXELS * self.voxel_mm, self.image)
        detail = self.image - blur(self.image)
        return detail / (blur(detail * detail) + _NOISE_VARIANCE).sqrt()

    @cached_property
    def centre_of_mass_mm(self) -> Tensor:
        """The centre of mass of the body in RAS coordinates."""
        mass = self.image.sum(dim=0).clamp(max=_BODY_MEAN_INTENSITY)
        return (self.grid.compute_points_mm(mass) * mass).sum(dim=(1, 2, 3)) / mass.sum()


@dataclass(frozen=True, eq=False)
class Atlas(WorkingScan):
    """A working scan with labels."""

    name: str
    classes: Tensor
    """(class, i, j, k): the class fractions of each voxel, without the background."""
    is_oriented: bool = True
    is_mirrored: bool = False

    def is_same_scan(self, scan: WorkingScan) -> bool:
        """Return whether `scan` has the same image."""
        return self.image.shape == scan.image.shape and torch.allclose(self.image, scan.image, atol=1e-5)

    def create_mirror_image(self, labels: Labels) -> Atlas:
        """Return the left-right mirror image, with the contralateral classes of `labels` swapped."""
        contralateral = labels.get_contralateral_classes()
        grid = SamplingGrid(self.grid.shape, np.diag([-1, 1, 1, 1]) @ self.grid.voxel_to_ras_mm)
        classes = self.classes[[contralateral.get(index, index) for index in range(len(self.classes))]]
        return replace(self, grid=grid, classes=classes, is_mirrored=True)


def to_sampling_grid(grid: Grid) -> SamplingGrid:
    """Convert `grid` to a `SamplingGrid`."""
    return SamplingGrid(grid.shape, grid.voxel_to_ras_mm)


def _iterate_slabs(shape: Sequence[int], channel_count: int = 1) -> Iterator[slice]:
    """Split `shape` along its last axis, so that a whole scan is never converted to float at once."""
    step = max(1, _VOXELS_PER_SLAB // (channel_count * shape[0] * shape[1]))
    return (slice(first, first + step) for first in range(0, shape[2], step))


def _downsample_volume(volume: Volume, convert: Callable[[np.ndarray], np.ndarray], grid: SamplingGrid) -> Tensor:
    """Average `volume` over each cell of `grid`, after `convert` has mapped its voxels to float32."""
    along_i, along_j, along_k = to_sampling_grid(volume.grid).create_averager(grid, torch.empty(0)).matrices
    slabs = [
        along_j @ (torch.from_numpy(convert(volume.voxels[..., s].T)) @ along_i.T)
        for s in _iterate_slabs(volume.grid.shape)
    ]
    return (torch.cat(slabs).permute(2, 1, 0) @ along_k.T).contiguous()


def _coarsen_to_budget(grid: SamplingGrid, max_voxels: int) -> SamplingGrid:
    coarse, spacing_mm = grid, grid.spacing_mm.min()
    while np.prod(coarse.shape) > max_voxels:
        spacing_mm *= 1.03
        coarse = grid.coarsen_to(spacing_mm)
    return coarse


def _resample_channels(grid: SamplingGrid, channels: Sequence[Volume], is_ct: Sequence[bool]) -> Tensor:
    images = []
    for volume, ct in zip(channels, is_ct, strict=True):
        low, high = _CT_WINDOW_HU if ct else compute_percentile_window(volume.voxels, (0.5, 99.5))
        # The bias field is multiplicative, so zero maps to zero unless the image has negative values.
        window = (low, high) if ct else (min(low, 0.0), high)
        images.append(_downsample_volume(volume, partial(apply_window, window=window), grid))
    return torch.stack(images)


def create_working_scan(channels: Sequence[Volume], is_ct: Sequence[bool]) -> WorkingScan:
    """Crop, downsample and normalize `channels`. `is_ct` has one flag per channel."""
    native_grid = to_sampling_grid(channels[0].grid)
    if sorted(native_grid.shape)[1] < 2 or any(
        np.ptp(sample) == 0 for sample in (sample_voxels(c.voxels) for c in channels) if len(sample)
    ):
        raise GumpError("the scan is blank or a single line, so it cannot be registered. Export the scan again.")
    coarse_grid = _coarsen_to_budget(native_grid, WORKING_VOXELS // 4)
    body_extent = find_nonzero_extent(
        _resample_channels(coarse_grid, channels, is_ct).amax(dim=0).numpy() > _BODY_THRESHOLD
    )
    if body_extent is None:
        raise GumpError("the scan contains no tissue, so it cannot be registered. Check the scan.")
    cell = np.divide(native_grid.shape, coarse_grid.shape)
    first = np.floor([bounds.start - 1 for bounds in body_extent] * cell).clip(min=0)
    stop = np.ceil([bounds.stop + 1 for bounds in body_extent] * cell).clip(max=native_grid.shape)
    grid = _coarsen_to_budget(native_grid.create_subgrid((stop - first).tolist(), first, np.ones(3)), WORKING_VOXELS)
    image = _resample_channels(grid, channels, is_ct)
    in_body = image.amax(dim=0) > _BODY_THRESHOLD
    for channel, ct in zip(image, is_ct, strict=True):
        if not ct and in_body.any():
            channel *= _BODY_MEAN_INTENSITY / channel[in_body].mean().clamp(min=1e-3)
    return WorkingScan(grid, image)


def create_atlas(
    name: str, channels: Sequence[Volume], label_indices: np.ndarray, is_ct: Sequence[bool], label_count: int
) -> Atlas:
    """Create the atlas `name` from `channels` and `label_indices`, in which every voxel must be labelled."""
    scan, mask = create_working_scan(channels, is_ct), Volume(label_indices, channels[0].grid)
    classes = [
        _downsample_volume(mask, lambda voxels, n=label_index: np.ascontiguousarray(voxels == n, np.float32), scan.grid)  # type: ignore[misc]
        for label_index in range(1, label_count + 1)
    ]
    return Atlas(scan.grid, scan.image, name, torch.stack(classes), channels[0].grid.oriented)


def resample_to_native_grid(
    fields: Tensor, grid: SamplingGrid, native_grid: Grid, reduce: Callable[[Tensor], Tensor], dtype: type
) -> np.ndarray:
    """Interpolate `fields` from `grid` to `native_grid` in slabs, which `reduce` maps to one value per voxel."""
    along_i, along_j, along_k = grid.create_interpolator(to_sampling_grid(native_grid), fields).matrices
    result: np.ndarray = np.empty(native_grid.shape, dtype, order="F")
    for slab in _iterate_slabs(native_grid.shape, len(fields)):
        planes = (fields @ along_k[slab].T).permute(0, 3, 2, 1)
        result.T[slab] = reduce(along_j @ planes @ along_i.T).cpu().numpy()
    return result
