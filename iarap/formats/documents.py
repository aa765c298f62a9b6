"""Reading and writing YAML and JSON. Reading executes no code, and limits the expansion of YAML aliases."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from iarap.errors import InputError
from iarap.formats.atomic import read_bytes, write_bytes

DOCUMENT_SUFFIXES = (".yaml", ".yml", ".json")
MAX_DOCUMENT_BYTES = 32 << 20
MAX_DOCUMENT_VALUES = 2_000_000  # with aliases expanded
MAX_NESTING_DEPTH = 32


class _DocumentError(Exception):
    """The document is well-formed, but has a duplicate key or exceeds a limit."""


def _build_mapping(pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    """Build a dict with lowercase keys from `pairs`, rejecting duplicates and applying YAML's `<<` merge."""
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        name = str(key).lower()
        if name in mapping:
            raise _DocumentError(
                f"duplicate key {name!r} in one mapping. Remove one, or begin a new list entry with '-'"
            )
        mapping[name] = value
    inherited = mapping.pop("<<") if isinstance(mapping.get("<<"), dict) else {}
    return inherited | mapping


def _check_expanded_size(text: str) -> None:
    """Reject YAML `text` whose nesting depth or value count, with aliases expanded, exceeds its limit.

    The check reads only parser events, and constructs no values.
    """
    value_count = 0
    anchor_sizes: dict[str, int] = {}
    open_collections: list[tuple[str, int]] = []  # the anchor of each, and `value_count` at its start
    for event in yaml.parse(text, yaml.CBaseLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            anchor = event.anchor or ""
            open_collections.append((anchor, value_count))
            anchor_sizes[anchor] = MAX_DOCUMENT_VALUES  # An alias inside its anchor expands infinitely.
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start_count = open_collections.pop()
            anchor_sizes[anchor] = value_count - start_count
        if isinstance(event, yaml.AliasEvent):
            value_count += anchor_sizes.get(event.anchor or "", 1)
        else:
            value_count += 1
        if value_count > MAX_DOCUMENT_VALUES or len(open_collections) > MAX_NESTING_DEPTH:
            raise _DocumentError(
                f"the document expands to more than {MAX_DOCUMENT_VALUES:,} values, or nests deeper than "
                f"{MAX_NESTING_DEPTH} levels. Remove the aliases, and move long point lists to separate files"
            )


class _StringScalarLoader(yaml.CBaseLoader):
    """A YAML loader that keeps scalars as strings, so that `1e-3`, `010` and `no` are not reinterpreted."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        return _build_mapping(self.construct_pairs(node, deep=True))


def _build_parse_error(path: Path, error: Exception) -> InputError:
    cause = " ".join(str(error).split())
    return InputError(f"{path}: cannot be parsed ({cause}). Save it as YAML or JSON in UTF-8.")


def decode_document(data: bytes, path: Path) -> str:
    """Decode `data`, the content of `path`, to text with LF line endings.

    No-break spaces, which are common in text copied from web pages, become spaces.
    """
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise _build_parse_error(path, error) from None
    return re.sub(r"\r\n?", "\n", text).replace("\N{NO-BREAK SPACE}", " ")


def parse_document(text: str, path: Path, resolve_scalars: bool = False) -> Any:
    """Parse `text` as a YAML or JSON document.

    Args:
        text: The result of `decode_document`.
        path: The source file. Its suffix selects the syntax, and errors name it.
        resolve_scalars: If false, YAML scalars stay strings, and keys are lowercased and must be unique.

    Returns:
        Nested lists and dicts, or None for an empty document.
    """
    if not text.strip():
        return None
    try:
        if path.suffix.lower() == ".json":
            return json.loads(text, object_pairs_hook=None if resolve_scalars else _build_mapping)
        _check_expanded_size(text)
        return yaml.load(text, yaml.CSafeLoader if resolve_scalars else _StringScalarLoader)
    except _DocumentError as error:
        raise InputError(f"{path}: {error}.") from None
    except yaml.MarkedYAMLError as error:
        location = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise InputError(
            f"{path}: {location}{error.problem}. Check the brackets, and indent with spaces."
        ) from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise _build_parse_error(path, error) from None


def read_document(path: Path, resolve_scalars: bool = False) -> Any:
    """Read the YAML or JSON file at `path`. See `parse_document` for `resolve_scalars` and the result."""
    text = decode_document(read_bytes(path, MAX_DOCUMENT_BYTES), path)
    return parse_document(text, path, resolve_scalars)


def write_json(path: Path, document: Any) -> None:
    """Write `document` to `path` atomically, as indented JSON."""
    write_bytes(path, (json.dumps(document, indent=2) + "\n").encode())
