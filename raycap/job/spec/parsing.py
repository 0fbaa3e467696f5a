"""YAML to the plain values that JSON can hold, within limits."""

import re
from dataclasses import dataclass
from typing import Any, ClassVar

import yaml

from raycap.errors import InputError

MAX_BYTES = 2**20
MAX_VALUES = 100_000
MAX_CHARACTERS = 2**24
MAX_DEPTH = 20

_TAG = "tag:yaml.org,2002:"
_SCALARS = {_TAG + name for name in ("null", "bool", "int", "float", "str")}
_NUMBERS = {f"{_TAG}int", f"{_TAG}float"}
_LONGEST_NUMBER = 100


@dataclass
class Tally:
    """What has been read for one job, with each alias counted in full. Files that extend others share one."""

    values: int = 0
    characters: int = 0
    files: int = 0


class _Loader(yaml.SafeLoader):
    """Checks each node as it is read, so that nothing is built of a document that is too large."""

    # A name such as 2025-06-01 stays text.
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag != f"{_TAG}timestamp"]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, text: str, where: str, tally: Tally) -> None:
        super().__init__(text)
        self.where, self.tally, self.depth = where, tally, 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias, is_key = self.check_event(yaml.AliasEvent), parent is not None and index is None
        self.depth += 1
        self._count(self.depth, values=0 if is_key or is_alias else 1)
        node: Any = super().compose_node(parent, index)
        if is_alias:
            self._expand(node, self.depth)
        elif isinstance(node, yaml.ScalarNode):
            self._count(self.depth, characters=len(node.value))
        elif node.tag not in (f"{_TAG}map", f"{_TAG}seq"):
            raise _fault(node, f"a job file takes no {node.tag.replace(_TAG, '!!')}")
        elif isinstance(node, yaml.MappingNode):
            _require_distinct_keys(node)
        self.depth -= 1
        return node

    def _expand(self, node: yaml.Node, depth: int, values: int = 1) -> None:
        # An alias to a block that is still open lies inside that block, which is then endless.
        self._count(depth if node.end_mark else MAX_DEPTH + 1, values)
        if isinstance(node, yaml.ScalarNode):
            self._count(depth, characters=len(node.value))
        elif isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                self._expand(key, depth + 1, 0)
                self._expand(value, depth + 1)
        else:
            for item in node.value:
                self._expand(item, depth + 1)

    def _count(self, depth: int, values: int = 0, characters: int = 0) -> None:
        self.tally.values += values
        self.tally.characters += characters
        if depth > MAX_DEPTH:
            raise InputError(f"{self.where} nests more than {MAX_DEPTH} levels deep.")
        if self.tally.values > MAX_VALUES:
            raise InputError(f"With {self.where}, the job holds more than {MAX_VALUES:,} values.")
        if self.tally.characters > MAX_CHARACTERS:
            raise InputError(f"With {self.where}, the job holds more than {MAX_CHARACTERS:,} characters.")

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if not isinstance(node, yaml.ScalarNode):
            return super().construct_object(node, deep)
        kind = node.tag.replace(_TAG, "!!")
        if node.tag not in _SCALARS:
            raise _fault(node, f"a job file takes no {kind}. Put text in quotes")
        if node.tag in _NUMBERS and len(node.value) > _LONGEST_NUMBER:
            raise _fault(node, f"a number has over {_LONGEST_NUMBER} digits")
        try:
            node.value.encode()
            return super().construct_object(node, deep)
        except (ValueError, LookupError):
            raise _fault(node, f"{node.value!r:.60} cannot be read as {kind}") from None


# YAML 1.1 takes 1e-3 for text.
_Loader.add_implicit_resolver(f"{_TAG}float", re.compile(r"[-+]?[0-9]*\.?[0-9]{1,99}[eE][-+]?[0-9]+$"), None)


def _fault(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def _require_distinct_keys(node: yaml.MappingNode) -> None:
    seen = set()
    for key, _ in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _fault(key, "a key must be text. Put a value that begins with { or [ in quotes")
        if key.value in seen:
            raise _fault(key, f"{key.value!r:.80} is given twice")
        seen.add(key.value)


def parse(text: str, where: str, tally: Tally) -> Any:
    try:
        return _Loader(text, where, tally).get_single_data()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        if mark and text[mark.index : mark.index + 1] == "\t":
            why = "YAML takes no tab here. Use spaces"
        else:
            why = ", ".join(filter(None, (error.context, error.problem)))
        raise InputError(f"{where}{f', line {mark.line + 1}' if mark else ''}: {why}.") from error
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError(
            f"{where}, line {line}: U+{error.character:04X} is not text. Save the job as plain UTF-8."
        ) from error
    except (ValueError, OverflowError) as error:
        raise InputError(f"{where}: a \\U escape names no character. Put a path in single quotes.") from error
