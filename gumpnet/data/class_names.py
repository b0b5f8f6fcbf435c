"""Match class and structure names that are spelled differently."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable

from gumpnet.data.labels import parse_laterality
from gumpnet.imaging.io.reader import normalize_name


def _get_laterality_key(name: str) -> Hashable:
    return parse_laterality(name), tuple(re.findall(r"[^\w\s.,()-]", name))  # Symbols tell PTV+5 from PTV-5.


def _index_unique_names(names: Iterable[str], get_key: Callable[[str], Hashable]) -> dict[Hashable, str]:
    names_by_key = defaultdict(list)
    for name in names:
        names_by_key[get_key(name)].append(name)
    return {key: group[0] for key, group in names_by_key.items() if len(group) == 1}


def match_names(source_names: Iterable[str], target_names: Iterable[str]) -> dict[str, str]:
    """Map `source_names` one-to-one to `target_names`, and omit those without a unique match.

    Equal names match first, then those that differ in case and separators, and then those with the same laterality and
    structure, such as `hip_left` and `Left Hip`. `Lung-GTV` and `Lung_GTV` therefore stay apart if both occur.
    """
    sources, targets, matches = list(dict.fromkeys(source_names)), set(target_names), dict[str, str]()
    key_functions: tuple[Callable[[str], Hashable], ...] = (str, normalize_name, _get_laterality_key)
    for get_key in key_functions:
        if not (remaining := [name for name in sources if name not in matches]):
            break
        candidates = _index_unique_names(targets.difference(matches.values()), get_key)
        for key, name in _index_unique_names(remaining, get_key).items():
            if key in candidates:
                matches[name] = candidates[key]
    return {name: matches[name] for name in sources if name in matches}
