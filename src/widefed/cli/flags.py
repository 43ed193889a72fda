"""A flag for every setting, made from the settings model."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from cyclopts import Group, Parameter
from pydantic import BaseModel

from widefed.config.settings import Settings

F = TypeVar("F", bound=Callable[..., Any])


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
        annotation: Any = Annotated[str | None, flag]
        if setting.annotation is bool:
            annotation = Annotated[bool | None, flag, Parameter(show_default=False, negative_none=())]
        keyword = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        parameters.append(keyword)
    command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command
