"""Migration of stored plans and models to the current format, by adding the keys that preserve their behaviour.

The files also store hashes of their configurations. A hash that was valid before a migration is valid after it.
"""

import copy
from collections.abc import Callable
from typing import Any

from gumpnet.files import hash_values

PLANS_VERSION = 2
Json = dict[str, Any]
Normalize = Callable[[Json], Json]
"""A function that validates a configuration and returns it in its serialized form."""


def hash_configuration(configuration: Json, stage: str | None) -> str:
    """Hash `configuration` without its reasons. If `stage` is set, omit the other stages and the post-processing."""
    other_stage_keys = {"detector", "levelset", "clean_up"} - {stage} if stage else set()
    return hash_values(
        {key: value for key, value in configuration.items() if key not in {"reasons", *other_stage_keys}}
    )


def _from_version_1(stored: Json) -> Json:
    configuration = copy.deepcopy(stored)
    try:
        for channel in configuration["channels"]:
            channel.update(window=None, highlights="clip")
        augmentation, levelset = configuration["augmentation"], configuration["levelset"]
        augmentation.update(elastic=0, bias_field=0)
        augmentation.update(ct_anatomy=augmentation["scanner"])
        configuration["atlases"] = None
        configuration["detector"].update(share_of_minutes=0.25)
        levelset.update(box_start_rate=1)
        levelset["edge"].update(per_class=False)
        levelset["iteration"].update(relaxation=False)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"a configuration with format_version=1 is incomplete ({error})") from None
    return configuration


def _is_version_1(content: Any, key: str) -> bool:
    return isinstance(content, dict) and content.get("format_version") == 1 and isinstance(content.get(key), dict)


def migrate_plans(content: Any, normalize: Normalize) -> Any:
    """Return the `content` of a plans.json in the current format, using `normalize` to recompute its hash."""
    if not _is_version_1(content, "configurations"):
        return content
    configurations = {name: _from_version_1(stored) for name, stored in content["configurations"].items()}
    migrated = content | {"format_version": PLANS_VERSION, "configurations": configurations}
    if content.get("as_planned") == hash_values(content["configurations"]):
        migrated["as_planned"] = hash_values({name: normalize(values) for name, values in configurations.items()})
    return migrated


def migrate_model(content: Any, normalize: Normalize) -> Any:
    """Return the `content` of a model.json in the current format, using `normalize` to recompute its hashes."""
    if not _is_version_1(content, "configuration"):
        return content
    stored, migrated = content["configuration"], copy.deepcopy(content)
    migrated.update(format_version=PLANS_VERSION, configuration=normalize(_from_version_1(stored)))
    for stage in ("detector", "levelset"):
        try:
            run_config = migrated["training"][stage]["request"]
            if run_config["plans_hash"] == hash_configuration(stored, stage):
                run_config["plans_hash"] = hash_configuration(migrated["configuration"], stage)
        except KeyError, TypeError:  # start="loose" has no detector. The schema reports other missing keys.
            continue
    return migrated
