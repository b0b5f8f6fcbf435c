"""The inference graph of each stage, which maps tensors to named tensors. docs/onnx.md describes them."""

import torch
from torch import Tensor, nn

from gumpnet.config.plans import Configuration, Stage
from gumpnet.data.labels import Labels
from gumpnet.networks.detector import Detector
from gumpnet.networks.ensembles import WeightsMismatchError, get_step_names
from gumpnet.networks.level_sets import LevelSetNetwork
from gumpnet.networks.weights import StateDict


class DetectorGraph(nn.Module):
    """The detector with decoded outputs."""

    def __init__(self, configuration: Configuration, labels: Labels) -> None:
        super().__init__()
        self.network = Detector(configuration, labels)

    def forward(self, slices: Tensor) -> dict[str, Tensor]:
        """Return the corners, the confidences and, with a dense head, the logits for `slices`."""
        raw = self.network(slices)
        corners, confidences = self.network.decode_candidates(raw)
        return {"corners": corners, "confidences": confidences} | ({"logits": raw["logits"]} if "logits" in raw else {})


class LevelSetGraph(nn.Module):
    """The level set network with named outputs."""

    def __init__(self, configuration: Configuration, labels: Labels) -> None:
        super().__init__()
        self.network = LevelSetNetwork(configuration, configuration.levelset.count_level_sets(labels))
        self._step_names = get_step_names(configuration)

    def forward(self, slices: Tensor, phi_0: Tensor) -> dict[str, Tensor]:
        """Evolve `phi_0` on `slices`, and return g scaled to 0 to 1 and the level sets after each step."""
        g, steps = self.network(slices, phi_0)
        return {"g": g.float() / self.network.edge.max_g} | dict(zip(self._step_names, steps, strict=True))


InferenceGraph = DetectorGraph | LevelSetGraph
GRAPH_CLASSES: dict[Stage, type[InferenceGraph]] = {"detector": DetectorGraph, "levelset": LevelSetGraph}


def build_inference_graph(
    stage: Stage, weights: StateDict, configuration: Configuration, labels: Labels
) -> InferenceGraph:
    """Build the graph of `stage` with `weights`, in evaluation mode and with batch normalization fused."""
    with torch.random.fork_rng(devices=[]):  # Weight initialization must not advance the caller's random state.
        graph = GRAPH_CLASSES[stage](configuration, labels)
    try:
        graph.network.load_state_dict(weights)
    except RuntimeError:
        raise WeightsMismatchError() from None
    graph.eval().requires_grad_(False)
    graph.network.fold_batch_norm()
    return graph
