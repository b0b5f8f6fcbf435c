"""Initialize a network from the weights of another model, whose classes may differ."""

import re

import torch

from gumpnet.config.plans import Configuration, Stage
from gumpnet.data.class_names import match_names
from gumpnet.data.labels import Labels
from gumpnet.store.model import Model

# For each tensor with a channel for each class: its axis, and how many blocks of classes end that axis.
_CLASS_CHANNELS = {
    r"dense_head\.weight": (1, 1),
    r"dense_head\.bias": (0, 1),
    r"yolo\.model\.\d+\.cv3\.\d+\.2\.(weight|bias)": (0, 1),
    r"edge\.cnn\.stem\.0\.weight": (1, 1),
    r"edge\.cnn\.head\.weight": (1, 2),
    r"edge\.cnn\.head\.bias": (0, 2),
    r"blocks\.\d+\.gate\.a1_and_a2\.weight": (1, 2),
    r"blocks\.\d+\.cnn\.stem\.0\.weight": (1, 3),
    r"blocks\.\d+\.cnn\.head\.weight": (1, 1),
    r"blocks\.\d+\.cnn\.head\.bias": (0, 1),
}


def _has_channel_per_class(configuration: Configuration, labels: Labels) -> bool:
    plan = configuration.levelset
    is_auto = plan.edge.per_class and plan.edge.design == "elaborate" and plan.iteration.sees_phi_and_g
    return is_auto and not (labels.has_overlap or plan.shared_by)


def load_pretrained_weights(
    network: torch.nn.Module, stage: Stage, configuration: Configuration, labels: Labels, pretrained: Model
) -> float:
    """Copy each tensor of `pretrained` whose name and shape match, and the channels of the classes that both have.

    Returns the fraction of the values of `network` that were copied.
    """
    source_labels, target = pretrained.metadata.labels, network.state_dict()
    common_classes = {
        labels.names.index(name): source_labels.names.index(source_name)
        for name, source_name in match_names(labels.names, source_labels.names).items()
    }
    is_by_class = _has_channel_per_class(configuration, labels) and _has_channel_per_class(
        pretrained.metadata.configuration, source_labels
    )
    target_count, source_count, copied_count = len(labels.names), len(source_labels.names), 0
    for key, tensor in pretrained.load_weights().get(stage, {}).items():
        if key not in target:
            continue
        layout = next((layout for pattern, layout in _CLASS_CHANNELS.items() if re.fullmatch(pattern, key)), None)
        if layout and common_classes and is_by_class:
            axis, block_count = layout
            destination, source = target[key].movedim(axis, 0), tensor.movedim(axis, 0)
            offset = len(destination) - block_count * target_count
            if (offset + block_count * source_count, *destination.shape[1:]) == source.shape:
                indices = {index: index for index in range(offset)} | {
                    offset + block * target_count + index: offset + block * source_count + source_index
                    for block in range(block_count)
                    for index, source_index in common_classes.items()
                }
                destination[list(indices)] = source[list(indices.values())]
                copied_count += len(indices) * destination[0].numel()
        elif target[key].shape == tensor.shape:
            target[key].copy_(tensor)
            copied_count += tensor.numel()
    return copied_count / sum(tensor.numel() for tensor in target.values())
