"""Fail unless 95% of the function names that no convention exempts begin with a verb from verbs.txt.

python tools/check_function_names.py DIRECTORY ...

Exempt are properties, pytest fixtures, special methods, predicates and converters, and names that are part of the
command line, of the public API or of a library's interface.
"""

import ast
import re
import sys
from pathlib import Path

MIN_FRACTION = 0.95
VERBS = frozenset(Path(__file__).with_name("verbs.txt").read_text(encoding="utf-8").split())
EXEMPT_NAMES = re.compile(r"__\w+__|(is|has|to|from|test|pytest)_\w+|forward|main|step|level_set|atlas|models|demo")
EXEMPT_DECORATORS = re.compile(r"property|setter|fixture")
JAVASCRIPT_FUNCTION = re.compile(r"\bfunction\*? +(\w+)")


def list_function_names(path: Path) -> list[str]:
    """Return the names in the Python or JavaScript file at `path` that are not exempt, in snake case."""
    source = path.read_text(encoding="utf-8")
    if path.suffix == ".js":
        names = [re.sub("(?=[A-Z])", "_", name).lower() for name in JAVASCRIPT_FUNCTION.findall(source)]
    else:
        names = [
            node.name
            for node in ast.walk(ast.parse(source))
            if isinstance(node, ast.FunctionDef)
            and not any(EXEMPT_DECORATORS.search(ast.unparse(decorator)) for decorator in node.decorator_list)
        ]
    return [name for name in names if not (EXEMPT_NAMES.fullmatch(name) or EXEMPT_NAMES.fullmatch(name.lstrip("_")))]


def main() -> None:
    """Print the names without a leading verb, and the fraction with one."""
    paths = [path for root in sys.argv[1:] for path in sorted(Path(root).rglob("*")) if path.suffix in (".py", ".js")]
    names = [(path, name) for path in paths for name in list_function_names(path)]
    violations = [(path, name) for path, name in names if name.lstrip("_").split("_")[0] not in VERBS]
    for path, name in violations:
        print(f"{path}: {name}")
    fraction = 1 - len(violations) / len(names)
    print(f"{fraction:.1%} of {len(names)} function names begin with a verb.")
    sys.exit(fraction < MIN_FRACTION)


if __name__ == "__main__":
    main()
