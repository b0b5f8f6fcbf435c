"""The training loop, which all stages share."""

import math
import shutil
import sys
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import cv2
import torch
from threadpoolctl import threadpool_limits
from torch.utils.data import DataLoader, Dataset

from gumpnet.errors import GumpError
from gumpnet.networks.device import Device
from gumpnet.reporting import Reporter
from gumpnet.store.model import StageProgress, StageRunConfig
from gumpnet.training.checkpoint import Checkpoint
from gumpnet.training.distributed import SINGLE_PROCESS, DistributedContext
from gumpnet.training.gpu_tuning import compile_if_faster
from gumpnet.training.optimizers import CombinedOptimizer
from gumpnet.training.sampling.base import Batch, Sampler
from gumpnet.training.stages import StageSetup
from gumpnet.training.teacher import Teacher

CHECKPOINT_INTERVAL_S = 60.0
_SHARED_MEMORY_DIRECTORY, _MIN_SHARED_MEMORY_BYTES = Path("/dev/shm"), 2 << 30
_MAX_STEPS = 10**9
# Shorter runs do not amortize the compilation, which takes about a minute.
_MIN_STEPS_TO_COMPILE, _MIN_MINUTES_TO_COMPILE = 10_000, 5


class _BatchDataset(Dataset[Any]):
    def __init__(self, sampler: Sampler, config: StageRunConfig, context: DistributedContext) -> None:
        self._sampler, self._config, self._context = sampler, config, context
        # Workers pass tensors through shared memory, which may be too small in a container; arrays use a pipe.
        self._as_arrays = (
            _SHARED_MEMORY_DIRECTORY.is_dir()
            and shutil.disk_usage(_SHARED_MEMORY_DIRECTORY).free < _MIN_SHARED_MEMORY_BYTES
        )

    def __getitem__(self, index: int) -> Any:
        batch_size = self._config.schedule.batch_size
        batch = self._sampler.sample_batch(
            self._config.seed, self._context.get_shard(range(index * batch_size, (index + 1) * batch_size))
        )
        return {key: value.numpy() for key, value in batch.items()} if self._as_arrays else batch


@contextmanager
def _hide_main_module() -> Generator[None]:
    """Keep the processes that start in the block from running the caller's script, from which they need nothing."""
    main_module = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main_module


def _initialize_worker(worker_id: int) -> None:
    """Limit a data loader process to one core. torch limits only its own threads."""
    threadpool_limits(1, "blas")
    if cv2.getNumThreads() > 1:
        cv2.setNumThreads(0)  # Unlike 1, 0 does not join the threads of a pool that was inherited through a fork.


def _load_batches(
    setup: StageSetup, checkpoint: Checkpoint, device: Device, worker_count: int, context: DistributedContext
) -> Iterator[Batch]:
    loader = DataLoader(
        _BatchDataset(setup.sampler, checkpoint.config, context),
        batch_size=None,
        collate_fn=dict,
        sampler=range(checkpoint.progress.steps, _MAX_STEPS),
        num_workers=worker_count,
        worker_init_fn=_initialize_worker,
        pin_memory=device.torch_device.type == "cuda",
    )
    try:
        with _hide_main_module() if worker_count else nullcontext():
            batches = iter(loader)
        for batch in batches:
            yield setup.sampler.prepare_batch(
                {key: torch.as_tensor(value) for key, value in batch.items()}, device.torch_device
            )
    except EOFError, OSError:
        # A worker that dies while sending a batch first causes a broken pipe. torch raises the real cause from a
        # signal handler shortly afterwards, and that must happen here, where the error is translated.
        time.sleep(2 * bool(worker_count))
        raise


def run_stage(
    setup: StageSetup,
    checkpoint: Checkpoint,
    device: Device,
    worker_count: int,
    save_progress: Callable[[], None],
    reporter: Reporter,
    context: DistributedContext = SINGLE_PROCESS,
) -> None:
    """Train `setup` from `checkpoint` to the end. `checkpoint` is updated before each call of `save_progress`."""
    config, schedule = checkpoint.config, checkpoint.config.schedule
    steps_per_epoch = schedule.get_steps_per_epoch(setup.sampler.slice_count)
    device.move_to_device(setup.network)
    setup.network.train()
    optimizer = CombinedOptimizer(setup.network, setup.optimizer_plan, device)
    teacher = Teacher(setup, device) if setup.sampler.has_unlabelled else None
    if checkpoint.weights:
        checkpoint.restore_state(setup.network, optimizer, teacher)
    is_long = schedule.epochs * steps_per_epoch - checkpoint.progress.steps >= _MIN_STEPS_TO_COMPILE
    if config.minutes is not None:
        is_long = config.minutes >= _MIN_MINUTES_TO_COMPILE
    wrapped = setup
    if is_long and setup.can_compile and device.is_compile_enabled:
        wrapped = compile_if_faster(setup, schedule.batch_size // context.world_size, device, reporter)
    wrapped = replace(wrapped, network=context.wrap_network(wrapped.network))
    steps, epoch_losses = checkpoint.progress.steps, list(checkpoint.progress.epoch_losses)
    losses = checkpoint.current_epoch_losses
    saved_at = time.monotonic()
    started_at = saved_at - checkpoint.progress.seconds

    def get_fraction_done() -> float:
        if config.minutes is None:
            return steps / (schedule.epochs * steps_per_epoch)
        return min(1, context.broadcast_from_rank_zero(time.monotonic() - started_at) / (60 * config.minutes))

    requested_at = resumed_at = time.monotonic()
    waited_s = 0.0
    for batch in _load_batches(setup, checkpoint, device, worker_count, context):
        waited_s += time.monotonic() - requested_at
        fraction = get_fraction_done()
        if teacher:
            teacher.add_pseudo_labels(batch, fraction)
        loss = optimizer.step(wrapped.compute_loss(batch, device), fraction)
        if math.isnan(loss):
            raise GumpError(
                f"{setup.title}: the loss or its gradient is NaN or infinite at step {steps + 1}. The last valid "
                "checkpoint is kept. Lower learning_rate in plans.json and train again with --overwrite."
            )
        steps += 1
        if teacher:
            teacher.update_ema(steps)
        losses.append(loss)
        fraction, mean_loss = get_fraction_done(), sum(losses) / len(losses)
        reporter.advance(setup.title, fraction, f"epoch {len(epoch_losses) + 1}, loss {mean_loss:.3f}")
        now, is_finished = time.monotonic(), fraction >= 1
        if is_finished or steps % steps_per_epoch == 0:
            epoch_losses.append(mean_loss)
            losses.clear()
            reporter.log_debug(f"{setup.title}: epoch {len(epoch_losses)}, step {steps}, loss {mean_loss:.4f}")
        if is_finished or now - saved_at >= CHECKPOINT_INTERVAL_S:
            checkpoint.capture_state(setup.network, optimizer, teacher)
            checkpoint.progress = StageProgress(
                steps=steps, seconds=now - started_at, finished=is_finished, epoch_losses=tuple(epoch_losses)
            )
            save_progress()
            saved_at = now
        if is_finished:
            loading_fraction = waited_s / (now - resumed_at)
            reporter.log_debug(
                f"{setup.title}: {loading_fraction:.0%} of the time was spent loading and augmenting data."
            )
            return
        requested_at = time.monotonic()
