"""YAML with limits on size, nesting and alias expansion."""

from typing import Any

import yaml

from sacnb.errors import InputError
from sacnb.files import PathLike, read_limited

MAX_MEGABYTES = 1
MAX_DEPTH = 50
MAX_VALUES = 200_000


def _check_expansion(content: bytes) -> None:
    """Count what the document would hold with its aliases written out, without building it."""
    total = 0
    anchors: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(content, yaml.SafeLoader):
        if isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in opened):
                raise InputError(f"the alias *{event.anchor} refers to a section that contains it")
            total += anchors.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            anchors[anchor] = total - start
        else:
            total += 1
        if len(opened) > MAX_DEPTH:
            raise InputError(f"the YAML is nested more than {MAX_DEPTH} levels deep")
        if total > MAX_VALUES:
            raise InputError(f"the YAML expands to more than {MAX_VALUES:,} values")


class _Loader(yaml.SafeLoader):
    """Notes repeated keys. As in ML-Agents, the last one wins."""

    notes: list[str]

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    self.notes.append(
                        f"{key.value!r} is given again at line {key.start_mark.line + 1}, which hides the first"
                    )
                seen.add(key.value)
        return node


def read_yaml(path: PathLike, notes: list[str] | None = None) -> Any:
    content = read_limited(path, MAX_MEGABYTES)
    try:
        _check_expansion(content)
        loader = _Loader(content)
        loader.notes = [] if notes is None else notes
        return loader.get_single_data()
    except InputError:
        raise
    except yaml.reader.ReaderError as error:
        raise InputError(f"not YAML text in UTF-8 or UTF-16 ({error.reason}, at byte {error.position})") from None
    except yaml.MarkedYAMLError as error:
        place = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "; indent with spaces, not tabs" if "'\\t'" in str(error.problem) else ""
        if not hint and "\u00a0".encode() in content:
            hint = "; the file has no-break spaces, as text copied from a web page may: retype them"
        raise InputError(f"not valid YAML{place}: {error.problem}{hint}") from None
    except (ValueError, TypeError, AttributeError, KeyError, IndexError) as error:  # such as the date 2024-13-45
        raise InputError(f"not valid YAML: a value cannot be read ({error})") from None
