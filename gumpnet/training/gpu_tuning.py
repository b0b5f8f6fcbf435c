"""Tune a stage for a GPU: fit the batch size to its memory, and compile the network if that is faster."""

import copy
import time
from dataclasses import replace

import torch
from torch import Tensor

from gumpnet.config.plans import Schedule
from gumpnet.networks.device import Device
from gumpnet.reporting import Reporter
from gumpnet.training.stages import StageSetup

_PROBE_SAMPLE_COUNT = 2
# Gradients, workspaces and fragmentation need memory in addition to the tensors that autograd saves.
_MEMORY_PER_SAVED_BYTE = 1.8
_TIMED_STEPS = 10


def _estimate_bytes_per_sample(setup: StageSetup, device: Device) -> float:
    network, saved_bytes = copy.deepcopy(setup.network), {}
    device.move_to_device(network)
    batch = setup.sampler.prepare_batch(setup.sampler.sample_batch(0, range(_PROBE_SAMPLE_COUNT)), device.torch_device)

    def record_size(tensor: Tensor) -> Tensor:
        saved_bytes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor), device.autocast():
        network.train()(*(batch[key] for key in setup.input_keys))
    return _MEMORY_PER_SAVED_BYTE * sum(saved_bytes.values()) / _PROBE_SAMPLE_COUNT


def fit_schedule_to_memory(setup: StageSetup, schedule: Schedule, device: Device, world_size: int) -> Schedule:
    """Halve the batch size of `schedule` until it fits on `device`, and add steps to keep the sample count."""
    if (free_bytes := device.get_free_bytes()) is None:
        return schedule
    max_batch_size, batch_size = (
        world_size * free_bytes / _estimate_bytes_per_sample(setup, device),
        schedule.batch_size,
    )
    while batch_size > max_batch_size and batch_size % (2 * world_size) == 0:
        batch_size //= 2
    steps = schedule.steps_per_epoch and schedule.steps_per_epoch * schedule.batch_size // batch_size
    return Schedule(epochs=schedule.epochs, steps_per_epoch=steps, batch_size=batch_size)


def _time_forward_backward(setup: StageSetup, batch: dict[str, Tensor], device: Device) -> float:
    times_s = []
    for _ in range(_TIMED_STEPS):
        started_at = time.perf_counter()
        loss = setup.compute_loss(batch, device)
        loss.backward()
        loss.item()
        times_s.append(time.perf_counter() - started_at)
    return sorted(times_s)[_TIMED_STEPS // 2]


def compile_if_faster(setup: StageSetup, batch_size: int, device: Device, reporter: Reporter) -> StageSetup:
    """Time `setup` on `device` with and without torch.compile, and return the faster. The weights are unchanged."""
    state = copy.deepcopy(setup.network.state_dict())
    batch = setup.sampler.prepare_batch(setup.sampler.sample_batch(0, range(batch_size)), device.torch_device)
    eager_s = _time_forward_backward(setup, batch, device)
    try:
        compiled = replace(setup, network=torch.compile(setup.network, dynamic=False))  # type: ignore[arg-type]
        speedup = eager_s / _time_forward_backward(compiled, batch, device)
    except Exception as error:  # A missing compiler or Triton, or an old GPU: each has its own error type.
        reporter.log_debug(f"{setup.title}: torch.compile cannot run here ({type(error).__name__}), so it is disabled.")
        return setup
    finally:
        setup.network.load_state_dict(state)
        setup.network.zero_grad()
    decision = "enabled" if speedup > 1 else "disabled"
    reporter.log_debug(f"{setup.title}: compiled steps are {speedup:.2f} times as fast, so compilation is {decision}.")
    return compiled if speedup > 1 else setup
