"""Reading and validating settings, which are annotated constructor parameters.

One declaration holds a setting's type, range, description and default:

    width: Annotated[int, Range(2, 1024), "units in a hidden layer"] = 64

The config, its validation, `iarap train --help` and the limits on stored files all derive from it.
"""

import inspect
import math
from annotationlib import Format
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from numbers import Integral, Real
from types import NoneType
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin

from iarap.errors import InputError

_TYPE_DESCRIPTIONS = {
    int: "an integer",
    float: "a number",
    bool: "true or false",
    str: "a string",
    NoneType: "null",
}


class Range(NamedTuple):
    """The inclusive bounds of a number, or of each number in a list."""

    low: float
    high: float


class LengthRange(NamedTuple):
    """The inclusive bounds of the length of a list."""

    low: int
    high: int


T = TypeVar("T")
Injected = Annotated[T, None]  # marks a parameter that the job supplies, which is not a setting
Weight = Annotated[float, Range(0, 1e9)]
UnitInterval = Annotated[float, Range(0, 1)]
Count = Annotated[int, Range(0, 1_000_000)]
StepCount = Annotated[int, Range(1, 10_000_000)]


class Setting(NamedTuple):
    """The declaration of one setting. `default` is `inspect.Parameter.empty` if the setting is required."""

    value_type: Any
    default: Any
    description: str
    value_range: Range | None
    length_range: LengthRange | None

    def is_valid(self, value: Any) -> bool:
        """Return whether `value` has the declared type and range. An unsupported type accepts any value."""
        origin = get_origin(self.value_type)
        type_arguments = get_args(self.value_type)
        if origin is Union:
            return any(self._replace(value_type=member).is_valid(value) for member in type_arguments)
        if origin is Literal:
            return value in type_arguments
        if origin in (Sequence, list):
            return self._is_valid_list(value, item_type=type_arguments[0])
        if self.value_type in (int, float):
            return self._is_valid_number(value)
        if self.value_type in (bool, str, NoneType):
            return isinstance(value, self.value_type)
        return True

    def _is_valid_list(self, value: Any, item_type: Any) -> bool:
        min_length, max_length = self.length_range or (0, math.inf)
        if not (isinstance(value, list | tuple) and min_length <= len(value) <= max_length):
            return False
        item_setting = self._replace(value_type=item_type)
        return all(item_setting.is_valid(item) for item in value)

    def _is_valid_number(self, value: Any) -> bool:
        number_class = Integral if self.value_type is int else Real
        is_number = isinstance(value, number_class) and not isinstance(value, bool)
        if not is_number:
            return False
        return not self.value_range or self.value_range.low <= value <= self.value_range.high

    @property
    def expected_description(self) -> str:
        """A phrase that describes the valid values, such as "an integer from 2 to 1,024"."""
        origin = get_origin(self.value_type)
        type_arguments = get_args(self.value_type)
        if origin is Union:
            members = [self._replace(value_type=member) for member in type_arguments]
            return ", or ".join(member.expected_description for member in members)
        if origin is Literal:
            choices = ", ".join(map(str, type_arguments))
            return f"one of {choices}" if len(type_arguments) > 1 else choices
        if origin in (Sequence, list):
            length = f"{self.length_range.low} to {self.length_range.high} " if self.length_range else ""
            item_setting = self._replace(value_type=type_arguments[0])
            return f"a list of {length}values, each {item_setting.expected_description}"
        description = _TYPE_DESCRIPTIONS.get(self.value_type, "any value")
        if self.value_range and self.value_type in (int, float):
            description += f" from {self.value_range.low:,.10g} to {self.value_range.high:,.10g}"
        return description


def get_parameters(target: Callable[..., Any]) -> list[inspect.Parameter]:
    """Return the parameters of the function `target` or, for a class, of its constructor without `self`.

    An annotation with an undefined name is returned as a forward reference.
    """
    function = target.__init__ if isinstance(target, type) else target  # type: ignore[misc]
    signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
    parameters = list(signature.parameters.values())
    return parameters[1:] if isinstance(target, type) else parameters


@cache
def get_settings(target: Callable[..., Any]) -> dict[str, Setting]:
    """Return the settings of the class or function `target` by name, without its `Injected` parameters."""
    settings = {}
    for parameter in get_parameters(target):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        value_type = parameter.annotation
        metadata: list[Any] = []
        if get_origin(value_type) is Annotated:
            value_type, *metadata = get_args(value_type)
        if None in metadata:  # the marker of `Injected`
            continue
        metadata_by_type = {type(item): item for item in metadata}
        settings[parameter.name] = Setting(
            value_type,
            parameter.default,
            description=metadata_by_type.get(str, ""),
            value_range=metadata_by_type.get(Range),
            length_range=metadata_by_type.get(LengthRange),
        )
    return settings


def check_settings(target: Callable[..., Any], values: Mapping[str, Any], prefix: str = "") -> None:
    """Raise InputError for the first of `values` that is invalid for its setting of `target`.

    The message names the setting with `prefix`, such as "data.", before it.
    """
    for name, setting in get_settings(target).items():
        value = values.get(name, setting.default)
        if value is not setting.default and not setting.is_valid(value):
            raise InputError(
                f"The setting {prefix}{name} is {value!r}, but must be {setting.expected_description}."
            )
