"""The torch backend, on any `Device`."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from gumpnet.config.plans import Configuration, Stage
from gumpnet.data.labels import Labels
from gumpnet.networks.device import Device
from gumpnet.networks.ensembles import MAX_INFERENCE_THREADS, Network
from gumpnet.networks.graphs import build_inference_graph
from gumpnet.networks.weights import StateDict
from gumpnet.parallel import map_in_order


class TorchBackend:
    """The `InferenceBackend` that runs state dicts on `device`."""

    supports_dynamic_shapes = False

    def __init__(self, device: Device) -> None:
        self.device, self.is_cpu = device, device.is_cpu

    def load_network(self, stage: Stage, stored: StateDict, configuration: Configuration, labels: Labels) -> Network:
        """Build the network of `stage` with the weights `stored`, and move it to the device."""
        graph = build_inference_graph(stage, stored, configuration, labels)
        self.device.move_to_device(graph)

        @torch.inference_mode()
        def run_network(output_names: Sequence[str], *inputs: np.ndarray) -> list[np.ndarray]:
            with self.device.autocast():
                outputs = graph(*map(self.device.to_tensor, inputs))
            return [outputs[name].contiguous().cpu().numpy() for name in output_names]

        return run_network

    def map[Item, Result](self, function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
        """Apply `function` to `items` in order. A CPU runs several at once: small layers scale badly across cores."""
        thread_count = torch.get_num_threads()
        worker_count = max(1, min(thread_count, MAX_INFERENCE_THREADS)) if self.is_cpu else 1

        def run_in_worker(item: Item) -> Result:
            torch.set_num_threads(thread_count // worker_count)
            return function(item)

        try:
            yield from map_in_order(run_in_worker, items, worker_count)
        finally:
            torch.set_num_threads(thread_count)
