"""A flag for every setting, made from the settings model."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from cyclopts import Group, Parameter
from pydantic import BaseModel

from widefed.config.settings import PART_SETTINGS, PATH_SETTINGS, Accepts, Settings

F = TypeVar("F", bound=Callable[..., Any])
# The settings that take built-in names or paths, among other text.
OPEN_CHOICES = {*PART_SETTINGS, *PATH_SETTINGS, "freeze", "metrics", "log"}


def offering(name: str, model: type[BaseModel] = Settings) -> Parameter:
    """What the shell completes for a setting. cyclopts' own `choices` would take validation from `model`."""
    if model is Settings and name in OPEN_CHOICES:
        return Parameter(completer=lambda context: _values(name, context.incomplete))
    choices = _literal_values(model.model_fields[name].rebuild_annotation())
    return Parameter(completer=lambda _: choices) if choices else Parameter()


def _values(name: str, typed: str) -> list[str]:
    from widefed.cli.completion import values_of  # Only a TAB needs it.

    return values_of(name, typed)


def _literal_values(annotation: Any) -> tuple[str, ...]:
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    parts = [annotation.type] if isinstance(annotation, Accepts) else get_args(annotation)
    return tuple(value for part in parts for value in _literal_values(part))


def with_setting_flags(command: F, model: type[BaseModel] = Settings) -> F:
    """Replace a command's `**settings` by flags. They pass their text on to `model`, which validates it."""
    signature = inspect.signature(command)
    parameters = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    groups: dict[str, Group] = {}
    for name, setting in model.model_fields.items():
        extra = setting.json_schema_extra
        heading = str(extra["group"]) if isinstance(extra, dict) else "Settings"
        flag = Parameter(
            group=groups.setdefault(heading, Group(heading, sort_key=len(groups) + 1)),
            help=setting.description,
            show_default=setting.default is not None and str(setting.default),
            metavar="",
            allow_leading_hyphen=name == "missing",
        )
        annotation: Any = Annotated[str | None, flag, offering(name, model)]
        if setting.annotation is bool:
            annotation = Annotated[bool | None, flag, Parameter(show_default=False, negative_none=())]
        keyword = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        parameters.append(keyword)
    command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command
