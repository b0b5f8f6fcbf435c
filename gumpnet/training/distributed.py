"""Data-parallel training under torchrun. Only rank 0 writes files; the other ranks only run training steps."""

import gc
import os
from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import distributed, nn

from gumpnet.errors import GumpError
from gumpnet.networks.device import Device

# The other ranks wait while rank 0 scores the detector.
_PROCESS_GROUP_TIMEOUT = timedelta(hours=2)


@dataclass(frozen=True)
class DistributedContext:
    """The rank of this process and the number of processes."""

    rank: int = 0
    world_size: int = 1

    def broadcast_from_rank_zero(self, value: Any = None) -> Any:
        """Return the `value` of rank 0 on every rank."""
        objects = [value]
        if self.world_size > 1:
            distributed.broadcast_object_list(objects)
        return objects[0]

    def get_shard(self, sample_indices: range) -> range:
        """Return this rank's part of the `sample_indices` of a batch."""
        if len(sample_indices) % self.world_size:
            raise GumpError(
                f"batch_size={len(sample_indices)} is not divisible by world_size={self.world_size}. "
                "Change batch_size in plans.json."
            )
        shard_size = len(sample_indices) // self.world_size
        return sample_indices[self.rank * shard_size : (self.rank + 1) * shard_size]

    def wrap_network(self, network: nn.Module) -> nn.Module:
        """Wrap `network` so that its gradients are averaged over all ranks."""
        return nn.parallel.DistributedDataParallel(network) if self.world_size > 1 else network


SINGLE_PROCESS = DistributedContext()


@contextmanager
def join_process_group(device: Device) -> Generator[DistributedContext]:
    """Join the process group of torchrun with a backend for `device`. Outside torchrun, yield `SINGLE_PROCESS`."""
    # Clusters also set WORLD_SIZE for jobs that never call torchrun; only torchrun sets the run's id.
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        yield SINGLE_PROCESS
        return
    is_cuda = device.torch_device.type == "cuda"
    if is_cuda:
        if int(os.environ["LOCAL_WORLD_SIZE"]) > torch.cuda.device_count():
            raise GumpError(f"torch finds only {torch.cuda.device_count()} GPUs here. Lower -num_gpus.")
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group(
        "nccl" if is_cuda and distributed.is_nccl_available() else "gloo", timeout=_PROCESS_GROUP_TIMEOUT
    )
    yield DistributedContext(distributed.get_rank(), distributed.get_world_size())
    gc.collect()  # A network that outlived its group would leave threads running, which abort the exit.
    distributed.destroy_process_group()
