"""Estimate the duration of a run from a few training steps on this machine."""

import time

from gumpnet.networks.device import Device
from gumpnet.training.optimizers import CombinedOptimizer
from gumpnet.training.stages import StageSetup

_TIMED_STEPS = 7


def measure_seconds_per_step(setup: StageSetup, batch_size: int, device: Device, worker_count: int) -> float:
    """Return the median duration of a step. This changes the weights of `setup`.

    Sampling is not timed if `worker_count` is positive, since workers sample concurrently.
    """
    device.move_to_device(setup.network)
    optimizer, times_s = CombinedOptimizer(setup.network.train(), setup.optimizer_plan, device), []
    for step in range(_TIMED_STEPS):
        started_at = time.perf_counter()
        batch = setup.sampler.sample_batch(step, range(batch_size))
        started_at = time.perf_counter() if worker_count else started_at
        optimizer.step(setup.compute_loss(setup.sampler.prepare_batch(batch, device.torch_device), device), 0)
        times_s.append(time.perf_counter() - started_at)
    return sorted(times_s)[_TIMED_STEPS // 2]


def format_duration(seconds: float) -> str:
    """Format `seconds` in minutes or hours."""
    minutes = max(1, round(seconds / 60))
    return f"{minutes / 60:.1f} hours" if minutes >= 120 else f"{minutes} minute{'s' * (minutes > 1)}"
