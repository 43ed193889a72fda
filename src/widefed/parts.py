"""Settings that have parameters of their own, written `name:key=value,key=value`."""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from widefed.errors import InputError, unknown


def _refuse_booleans(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


Whole = Annotated[int, BeforeValidator(_refuse_booleans), Field(ge=0, lt=2**63)]
Count = Annotated[int, BeforeValidator(_refuse_booleans), Field(ge=1, lt=2**63)]
NonNegative = Annotated[float, BeforeValidator(_refuse_booleans), Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[float, BeforeValidator(_refuse_booleans), Field(gt=0, allow_inf_nan=False)]
BelowOne = Annotated[float, BeforeValidator(_refuse_booleans), Field(ge=0, lt=1)]
UpToOne = Annotated[float, BeforeValidator(_refuse_booleans), Field(gt=0, le=1)]

# The user's own part, as file.py:name or package.module:name, and then any parameters.
OWN_PART = re.compile(r"(.+\.py:[\w.]+|[\w.]+:[\w.]+)(?::(.*))?")


def share_of(share: float, count: int) -> Fraction:
    """Exactly, as the share was written: 0.07 of 100 is 7, not 7.000000000000001."""
    return Fraction(str(share)) * count


@dataclasses.dataclass(frozen=True)
class Part:
    """One choice for a setting. Its fields are its parameters."""

    name: ClassVar[str]

    def __str__(self) -> str:
        """The spelling that `parse_part` reads back, with every parameter."""
        return spell_part(self.name, dataclasses.asdict(self))


def spell_part(name: str, parameters: Mapping[str, Any]) -> str:
    """A parameter that is None is left out."""
    given = {key: value for key, value in parameters.items() if value is not None}
    pairs = [
        f"{key}={str(value).lower() if isinstance(value, bool) else value}" for key, value in given.items()
    ]
    return f"{name}:{','.join(pairs)}" if pairs else name


P = TypeVar("P", bound=Part)


def by_name(*parts: type[P]) -> dict[str, type[P]]:
    table: dict[str, type[P]] = {}
    for part in parts:
        if table.setdefault(part.name, part) is not part:
            raise TypeError(f"{table[part.name]} and {part} both have the name {part.name!r}.")
    return table


def parse_part(setting: str, value: object, choices: Mapping[str, type[P]]) -> P:
    """Build a part from its string, a table with a `name` key, or the part itself."""
    name, parameters = name_and_parameters(setting, value)
    if name not in choices:
        raise unknown(setting, name, choices)
    return build_part(setting, name, choices[name], parameters)


def require_parameters(name: str, kind: type[Part], parameters: Mapping[str, Any]) -> None:
    known = [field.name for field in dataclasses.fields(kind) if field.init]
    for key in parameters:
        if not known:
            raise InputError(
                f"{name} has no parameters, so it takes no {key}. To set that for only some runs of a sweep, "
                f"list whole values such as name:{key}=1."
            )
        if key not in known:
            raise unknown(f"{name} parameter", str(key), known)


def build_part(setting: str, name: str, kind: type[P], parameters: Mapping[str, Any]) -> P:
    require_parameters(name, kind, parameters)
    try:
        return _adapter(kind).validate_python(parameters)  # type: ignore[no-any-return]
    except ValidationError as error:
        raise invalid_value(error, f"{setting} {name}: ") from None


_adapter: Callable[[type], TypeAdapter[Any]] = functools.cache(TypeAdapter)


def invalid_value(error: ValidationError, prefix: str = "") -> InputError:
    """The first of pydantic's complaints, as one sentence."""
    problem = error.errors()[0]
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "should")
    if problem["type"] == "missing":
        return InputError(f"{prefix}{problem['loc'][0]} must be given.")
    if not problem["loc"]:
        return InputError(f"{prefix}{reason}.")
    return InputError(f"{prefix}{problem['loc'][0]} {reason} (got {problem['input']!r}).")


def name_and_parameters(setting: str, value: object) -> tuple[str, dict[str, Any]]:
    """A part as it was written, taken apart but not yet checked."""
    if isinstance(value, Mapping) and "name" in value:
        return str(value["name"]), {key: item for key, item in value.items() if key != "name"}
    if not isinstance(value, str | Part):
        raise InputError(f"{setting} must be 'name:key=value' or a table with a 'name' key, not {value!r}.")
    text = str(value)
    own = OWN_PART.fullmatch(text) if setting == "algorithm" else None
    name, rest = own.groups("") if own else text.partition(":")[::2]
    parameters = {}
    for pair in filter(str.strip, rest.split(",")):
        key, equals, value = (piece.strip() for piece in pair.partition("="))
        if not equals:
            raise InputError(f"{setting} {text!r}: write parameters as name:key=value,key=value.")
        if key in parameters:
            raise InputError(f"{setting} {text!r} gives {key} twice.")
        parameters[key] = value
    return name.strip(), parameters
