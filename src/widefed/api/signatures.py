"""Showing each setting as a keyword of its own in `inspect.signature`, `help` and IPython."""

import functools
import inspect
import operator
import re
import textwrap
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, TypeVar, get_args, get_origin

from pydantic.fields import FieldInfo

from widefed.api.setting_types import OBJECT_TYPES
from widefed.config.settings import Settings

F = TypeVar("F", bound=Callable[..., Any])
# A docstring's entry for **settings, with any further lines.
SETTINGS_ENTRY = re.compile(r"^    \*\*settings:.*(\n        .*)*", re.MULTILINE)
WIDTH = 100


class Keyword(NamedTuple):
    default: Any
    description: str


def keyword_for(field: FieldInfo, addition: str = "") -> Keyword:
    # In reStructuredText, a word that ends in an underscore would be a link.
    description = re.sub(r"\b\w+_\b", r"`\g<0>`", str(field.description))
    default = "" if field.default is None else f" Default: {field.default!r}."
    return Keyword(field.default, description + addition + default)


@functools.cache
def run_keywords(with_objects: bool = True) -> dict[str, Keyword]:
    additions = {name: f" It can also be {each.description}." for name, each in OBJECT_TYPES.items()}
    return {
        name: keyword_for(field, additions.get(name, "") if with_objects else "")
        for name, field in Settings.model_fields.items()
    }


def showing_settings(keywords: Mapping[str, Keyword]) -> Callable[[F], F]:
    """Spell out a function's `**settings: Unpack[…]` in its signature and its docstring.

    The call is unchanged, so the defaults are only shown, and a setting that is left out stays not given.
    """

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        *parameters, settings = signature.parameters.values()
        types = get_args(settings.annotation)[0].__annotations__
        shown = {name: keyword for name, keyword in keywords.items() if name in types}
        parameters += [
            inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, default=keyword.default, annotation=_short(types[name])
            )
            for name, keyword in shown.items()
        ]
        function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        annotations = {each.name: each.annotation for each in parameters}
        function.__annotations__ = annotations | {"return": signature.return_annotation}
        entries = "\n".join(_entry(name, keyword.description) for name, keyword in shown.items())
        function.__doc__ = SETTINGS_ENTRY.sub(lambda _: entries, inspect.getdoc(function) or "")
        return function

    return decorate


def _short(union: Any) -> Any:
    """Beside str, names only serve an editor's completion. The description lists them too."""
    members = get_args(union)
    if str not in members:
        return union
    return functools.reduce(operator.or_, (each for each in members if get_origin(each) is not Literal))


@functools.cache
def _entry(name: str, description: str) -> str:
    indents: dict[str, Any] = {"initial_indent": " " * 4, "subsequent_indent": " " * 8}
    return textwrap.fill(f"{name}: {description}", WIDTH, break_on_hyphens=False, **indents)
