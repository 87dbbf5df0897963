"""A YAML parser that leaves scalars as text, and limits the size of a document."""

from typing import Any, ClassVar

import yaml

from fairveil.mechanisms.errors import InputError

MAX_CHARACTERS = 1_000_000
MAX_VALUES = 200_000  # with aliases expanded
MAX_DEPTH = 20


class _Loader(yaml.SafeLoader):
    """A loader that leaves every scalar except null as text, for the schema to convert.

    YAML 1.1 would turn the label `yes` into true and the group `010` into 8, yet leave `1e6` text.
    """

    yaml_implicit_resolvers: ClassVar = {  # type: ignore[misc]
        start: [rule for rule in rules if rule[0].endswith((":null", ":merge"))]
        for start, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def parse_yaml(text: str, origin: str) -> Any:
    """Return the document in `text`, or None if it is empty. `origin` is the key of any error."""
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"a scenario holds at most {MAX_CHARACTERS:,} characters.", key=origin)
    try:
        loader = _Loader(text)
        if (root := loader.get_single_node()) is None:
            return None
        _check_tree(root, origin)
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "Use spaces, not tabs." if r"'\t'" in str(error.problem) else ""
        raise InputError(
            f"this is not valid YAML: {error.problem}.", key=f"{origin}{line}", hint=hint
        ) from None
    except InputError:
        raise
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"this is not valid YAML: {error}", key=origin) from None


def _check_tree(root: yaml.Node, origin: str) -> None:
    """Reject duplicate keys, which YAML would drop, and aliases that expand beyond the limits."""
    stack, node_count = [(root, 0)], 0
    while stack:
        node, depth = stack.pop()
        node_count += 1
        if node_count + len(stack) > MAX_VALUES or depth > MAX_DEPTH:
            raise InputError("too large or too deep, once its aliases are written out.", key=origin)
        if isinstance(node, yaml.SequenceNode):
            stack += [(child, depth + 1) for child in node.value]
        elif isinstance(node, yaml.MappingNode):
            keys = set()
            for key, child in node.value:
                if not isinstance(key, yaml.ScalarNode) or key.value in keys:
                    name = repr(key.value) if isinstance(key, yaml.ScalarNode) else "each key"
                    line = key.start_mark.line + 1
                    raise InputError(
                        f"give {name} once, as plain text.", key=f"{origin}, line {line}"
                    )
                keys.add(key.value)
                stack.append((child, depth + 1))
