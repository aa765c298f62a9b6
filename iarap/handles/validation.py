"""Validation of the mappings, lists and numbers in a handle file.

Each function takes a `label`, which names the value in error messages.
"""

from collections.abc import Callable
from difflib import get_close_matches
from typing import Any

import numpy as np

from iarap.geometry.arrays import Array

MAX_MAGNITUDE = 1e30
MAX_REPR_LENGTH = 60  # characters of a value in an error message


class ValidationError(Exception):
    """A value is invalid. The message has no final period, and callers prefix the entry and the file."""


def format_value(value: Any) -> str:
    """Return the representation of `value` for an error message, truncated to `MAX_REPR_LENGTH`."""
    text = repr(value.tolist() if isinstance(value, np.ndarray) else value)
    return text if len(text) < MAX_REPR_LENGTH else text[: MAX_REPR_LENGTH - 3] + "..."


def parse_mapping(
    value: Any, label: str, required: tuple[str, ...] = (), optional: tuple[str, ...] = ()
) -> dict[str, Any]:
    """Return the mapping `value` with lowercase keys.

    Raises:
        ValidationError: A key of `required` is missing, or a key is in neither `required` nor `optional`.
    """
    known_keys = required + optional
    if not isinstance(value, dict):
        raise ValidationError(
            f"{label} must be a mapping with keys among {', '.join(known_keys)}, got {format_value(value)}"
        )
    fields = {str(key).lower().replace("centre", "center"): item for key, item in value.items()}
    for key in fields:
        if key not in known_keys:
            matches = get_close_matches(key, known_keys, n=1)
            remedy = f"Did you mean {matches[0]!r}?" if matches else f"Valid keys are {', '.join(known_keys)}"
            raise ValidationError(f"{label} has the unknown key {format_value(key)}. {remedy}")
    for key in required:
        if key not in fields:
            raise ValidationError(f"{label} is missing the required key {key!r}")
    return fields


def parse_named_list[T](
    value: Any, label: str, parse_entry: Callable[[str, Any], T], max_count: int
) -> list[T]:
    """Parse `value` as a list of entries, each with an optional key `name`.

    Args:
        value: The list. A falsy value is parsed as an empty list.
        label: The type of an entry, such as "joint".
        parse_entry: Receives the name and the value of an entry. The default names are "#1", "#2" and so on.
        max_count: The maximum number of entries.
    """
    if not value:
        return []
    if not isinstance(value, list | tuple):
        raise ValidationError(f"expected a list, got {format_value(value)}. Put '-' before each {label}")
    if len(value) > max_count:
        raise ValidationError(
            f"expected at most {max_count} {label} entries, got {len(value)}. "
            "One selection can list many points"
        )
    entries = []
    for number, entry in enumerate(value, 1):
        given_name = entry.get("name") if isinstance(entry, dict) else None
        name = str(given_name or f"#{number}")
        try:
            entries.append(parse_entry(name, entry))
        except ValidationError as error:
            raise ValidationError(f"{label} {name!r}: {error}") from None
    return entries


def parse_array(value: Any, label: str, shape: tuple[int, ...], expected: str) -> Array:
    """Convert `value` to a nonempty array of finite float64 numbers.

    Args:
        value: Nested lists of numbers or of their text, or an array.
        label: The name of the value.
        shape: The required shape. A leading -1 allows any number of rows, and a single row without its list.
        expected: A description of a valid value, with an example.
    """

    def build_format_error() -> ValidationError:
        return ValidationError(f"{label} must be {expected}, got {format_value(value)}")

    try:
        array = np.array(value, np.float64)
    except TypeError, ValueError, OverflowError:
        raise build_format_error() from None
    if shape[:1] == (-1,):
        if array.shape == shape[1:]:
            array = array[None]
        shape = array.shape[:1] + shape[1:]
    if not array.size or array.shape != shape:
        raise build_format_error()
    is_valid = np.abs(array) < MAX_MAGNITUDE
    if not is_valid.all():
        raise ValidationError(
            f"{label} must be finite and below {MAX_MAGNITUDE:g} in magnitude, got {array[~is_valid][0]:g}"
        )
    return array


def parse_vector(value: Any, label: str) -> Array:
    """Convert `value` to an array (3,)."""
    return parse_array(value, label, (3,), "3 numbers such as [0, 0.2, 0]")


def parse_number(value: Any, label: str, expected: str) -> float:
    """Convert `value` to a finite number. `expected` describes a valid value."""
    return float(parse_array(value, label, (), expected))


def parse_positive_number(value: Any, label: str, expected: str = "a number such as 0.1") -> float:
    """Convert `value` to a finite number above 0. `expected` describes a valid value."""
    number = parse_number(value, label, expected)
    if number <= 0:
        raise ValidationError(f"{label} must be positive, got {number:g}")
    return number
