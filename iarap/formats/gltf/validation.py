"""Validation of a glTF document against a declarative schema.

Each module of this package declares a schema for the members that it reads, and validates the document before
it reads them. Code that runs after that needs no type checks and catches no `TypeError` or `KeyError`.

Many files violate the specification in parts that an operation does not need, such as a material or an unused
mesh. A schema therefore requires only what its module reads, and follows indices instead of checking whole
arrays. The schemas for buffers, compression and geometry are checked when the file is loaded, and the others
at the start of the operation that needs them.

A schema is one of:

- `{"name": schema, "other?": schema, "*": schema}`: an object. `?` marks an optional member, and `*` stands
  for every member. `!` marks a required member explicitly, for a name that comes from the document. Members
  that are not listed are ignored.
- `[schema]`: an array whose elements all match `schema`.
- `(schema, ...)`: a value that matches all of the schemas, which are checked in order.
- `Integer`, `Predicate` or `Reference`.
- A function of the value and the document, which returns the schema of that value.
"""

import json
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from iarap.formats.errors import FileFormatError

JsonObject = dict[str, Any]

type ObjectSchema = dict[str, Schema]
type Schema = (
    ObjectSchema
    | list[Schema]
    | tuple[Schema, ...]
    | Integer
    | Predicate
    | Reference
    | Callable[[Any, JsonObject], Schema]
)

_MAX_INTEGER = 2**53 - 1  # the largest that the specification allows
_MAX_NESTING_DEPTH = 2000  # far below the depth at which `repr` overflows the stack
_MAX_VALUE_LENGTH = 60  # characters of a value in an error message


@dataclass(frozen=True)
class Integer:
    """An integer in [`minimum`, `maximum`], which `description` names in error messages."""

    description: str
    minimum: int = 0
    maximum: int = _MAX_INTEGER


@dataclass(frozen=True)
class Predicate:
    """A value for which `is_valid` returns true, which `description` names in error messages."""

    description: str
    is_valid: Callable[[Any], bool]


@dataclass(frozen=True, eq=False)
class Reference:
    """An index into the top-level array `array_name`, of an element that matches `target`."""

    array_name: str
    target: Schema = ()


ANY: Schema = ()
UNSIGNED = Integer("a non-negative integer")
STRING = Predicate("a string", lambda value: isinstance(value, str))
NUMBER = Predicate(
    "a finite number", lambda value: isinstance(value, int | float) and abs(value) <= sys.float_info.max
)
# An index that is only compared with other indices, so it may be dangling.
UNRESOLVED_INDEX = Predicate("an index", lambda value: not isinstance(value, list | dict))


def build_index_schema(array_name: str, length: int) -> Integer:
    """Return the schema of an index into the array `array_name`, which has `length` elements."""
    return Integer(f"an index into {array_name} (length {length})", maximum=length - 1)


def build_enum_schema(choices: Collection[int | str]) -> Predicate:
    """Return the schema of a value that equals one of `choices`."""
    values = list(choices)
    return Predicate(f"one of {', '.join(map(json.dumps, values))}", lambda value: value in values)


def convert_to_float_array(value: Any) -> np.ndarray:
    """Convert `value`, a JSON number or array, to a flat float64 array.

    `null`, which is how JavaScript serializes NaN, becomes NaN.
    """
    return np.array(value, np.float64).ravel()


def build_vector_schema(size: int, *, allow_scalar: bool = False, allow_nan: bool = False) -> Predicate:
    """Return the schema of a value that `convert_to_float_array` converts to `size` numbers.

    With `allow_scalar`, a single number is also valid. With `allow_nan`, the numbers need not be finite.
    """

    def is_valid(value: Any) -> bool:
        try:
            numbers = convert_to_float_array(value)
        except TypeError, ValueError, OverflowError:
            return False
        has_valid_size = len(numbers) == size or (allow_scalar and len(numbers) == 1)
        return has_valid_size and (allow_nan or bool(np.isfinite(numbers).all()))

    return Predicate(f"an array of {size} numbers", is_valid)


def allow_empty_values(schema: Schema) -> Schema:
    """Extend `schema` to `null`, zero and empty values, for a member that counts as absent if it is falsy."""
    return lambda value, document: schema if value else ANY


def _format_value(value: Any) -> str:
    # `iterencode` is lazy, so neither the size nor the nesting depth of `value` matters.
    text = "".join(islice(json.JSONEncoder().iterencode(value), 2 * _MAX_VALUE_LENGTH))
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[:_MAX_VALUE_LENGTH]}..."


def build_validation_error(json_path: str, expected: str, value: Any) -> FileFormatError:
    """Return the error for a `value` at `json_path` that does not match the description `expected`."""
    location = json_path.removeprefix(".") or "top level"
    return FileFormatError(f"invalid glTF: {location}: expected {expected}, got {_format_value(value)}")


def check_nesting_depth(document: JsonObject) -> None:
    """Reject `document` if any member, even one without a schema, exceeds the nesting depth limit.

    The limit ensures that every value can be formatted.
    """
    containers: list[Any] = [document]
    for _ in range(_MAX_NESTING_DEPTH):
        containers = [
            child
            for container in containers
            for child in (container.values() if isinstance(container, dict) else container)
            if type(child) is dict or type(child) is list
        ]
        if not containers:
            return
    raise FileFormatError(f"invalid glTF: the JSON is nested more than {_MAX_NESTING_DEPTH:,} levels deep")


class _Validator:
    """One pass over a document. Each `check_*` method returns the normalized value."""

    def __init__(self, document: JsonObject) -> None:
        self._document = document
        self._checked_targets: set[tuple[Reference, int]] = set()

    def check_value(self, value: Any, schema: Schema, path: str) -> Any:
        if isinstance(schema, Integer):
            return self.check_integer(value, schema, path)
        if isinstance(schema, dict):
            return self.check_object(value, schema, path)
        if isinstance(schema, Predicate):
            if not schema.is_valid(value):
                raise build_validation_error(path, schema.description, value)
            return value
        if isinstance(schema, Reference):
            return self.check_reference(value, schema, path)
        if isinstance(schema, list):
            return self.check_array(value, schema[0], path)
        if isinstance(schema, tuple):
            for subschema in schema:
                value = self.check_value(value, subschema, path)
            return value
        return self.check_value(value, schema(value, self._document), path)

    def check_integer(self, value: Any, schema: Integer, path: str) -> int:
        if isinstance(value, int | float) and schema.minimum <= value <= schema.maximum and value % 1 == 0:
            return int(value)
        raise build_validation_error(path, schema.description, value)

    def check_object(self, value: Any, schema: ObjectSchema, path: str) -> JsonObject:
        if value == []:
            value = {}
        if not isinstance(value, dict):
            raise build_validation_error(path, "an object", value)
        for key, member_schema in schema.items():
            name = key[:-1] if key[-1] in "?!" else key
            if key == "*":
                for name, member in value.items():
                    value[name] = self.check_value(member, member_schema, f"{path}.{name}")
            elif name in value:
                value[name] = self.check_value(value[name], member_schema, f"{path}.{name}")
            elif key[-1] != "?":
                raise build_validation_error(path, f"an object with the member {json.dumps(name)}", value)
        return value

    def check_array(self, value: Any, element_schema: Schema, path: str) -> list[Any]:
        if value == {}:
            value = []
        if not isinstance(value, list):
            raise build_validation_error(path, "an array", value)
        for index, element in enumerate(value):
            value[index] = self.check_value(element, element_schema, f"{path}[{index}]")
        return value

    def check_reference(self, value: Any, schema: Reference, path: str) -> int:
        array = self._document.get(schema.array_name, [])
        if not isinstance(array, list):
            raise build_validation_error(schema.array_name, "an array", array)
        if type(value) is not int or not 0 <= value < len(array):
            value = self.check_integer(value, build_index_schema(schema.array_name, len(array)), path)
        if (schema, value) not in self._checked_targets:
            self._checked_targets.add((schema, value))
            array[value] = self.check_value(array[value], schema.target, f"{schema.array_name}[{value}]")
        return value


def validate_document(document: Any, schema: Schema) -> None:
    """Raise `FileFormatError` at the first value in `document` that does not match `schema`.

    Two equivalent encodings are normalized in place: an integer written as `3.0`, which the specification
    allows, and `{}` for an empty array or `[]` for an empty object, which some JSON encoders confuse.
    """
    _Validator(document).check_value(document, schema, "")
