"""The API reference: readable signatures, and a check that it has every public name."""

import importlib
import inspect
import re
import typing
from typing import Any

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment
from sphinx.util import logging
from sphinx.util.docutils import SphinxDirective
from sphinx.util.inspect import stringify_signature
from sphinx.util.typing import stringify_annotation

from widefed.algorithms import FedAvg

MODULES = ("widefed", "widefed.algorithms", "widefed.theory", "widefed.wide")
# Users get these from widefed and never construct them, so their signatures are not shown.
RETURNED = re.compile(
    r"\w*Result|Reproduction|Candidates|Client|LocalClient|Server|Certificate|History|\w+Limit"
)
logger = logging.getLogger(__name__)


class Members(SphinxDirective):
    """`.. members:: a b c` gives a table of those names of the current module, and then each in full."""

    required_arguments, final_argument_whitespace = 1, True

    def run(self) -> list[nodes.Node]:
        module = importlib.import_module(self.env.ref_context["py:module"])
        names = self.arguments[0].split()
        table = [".. autosummary::", "   :signatures: none", "", *(f"   {name}" for name in names)]
        kinds = ["class" if inspect.isclass(getattr(module, name)) else "function" for name in names]
        entries = [f"\n.. auto{kind}:: {name}" for kind, name in zip(kinds, names, strict=True)]
        return self.parse_text_to_nodes("\n".join([*table, *entries] if len(names) > 1 else entries))


class Notes(SphinxDirective):
    """`.. notes:: module` gives that module's docstring, which defines its functions' notation."""

    required_arguments = 1

    def run(self) -> list[nodes.Node]:
        return self.parse_text_to_nodes(str(inspect.getdoc(importlib.import_module(self.arguments[0]))))


def settings_of(function: Any) -> list[inspect.Parameter]:
    """The keywords that a function's signature spells out in place of its source's **settings."""
    written = inspect.getargs(inspect.unwrap(function).__code__)
    own = [*written.args, written.varargs, written.varkw]
    return [each for each in inspect.signature(function).parameters.values() if each.name not in own]


def shorten_signature(
    _app: Sphinx, what: str, _name: str, obj: Any, _options: Any, shown: str | None, returns: str | None
) -> tuple[str, str | None] | None:
    """Leave the settings to the list of parameters, and pydantic's validators out of the types."""
    if what == "function" and (settings := settings_of(obj)):
        own = [each for each in inspect.signature(obj).parameters.values() if each not in settings]
        parameters = [each.replace(annotation=each.empty) for each in own]
        parameters.append(inspect.Parameter("settings", inspect.Parameter.VAR_KEYWORD))
    elif what == "class" and issubclass(obj, FedAvg):
        types = typing.get_type_hints(obj.__init__)
        own = list(inspect.signature(obj).parameters.values())
        parameters = [each.replace(annotation=types[each.name]) for each in own]
    elif what == "class" and RETURNED.fullmatch(obj.__name__):
        return "", None
    else:
        return None
    return stringify_signature(inspect.Signature(parameters), unqualified_typehints=True), returns


def extend_docstring(_app: Sphinx, what: str, _name: str, obj: Any, _options: Any, lines: list[str]) -> None:
    """Give the types that a short signature lacks, a class's base, and an algorithm's name as a setting."""
    if what == "function" and settings_of(obj):
        for parameter in inspect.signature(obj).parameters.values():
            entries = [at for at, line in enumerate(lines) if line.startswith(f":param {parameter.name}:")]
            if entries:
                kind = stringify_annotation(parameter.annotation, "smart", short_literals=True)
                lines.insert(entries[0], f":type {parameter.name}: {kind}")
    elif what in ("class", "exception"):
        public = public_objects().values()
        bases = [each for each in obj.__mro__[1:] if each in public or issubclass(each, Exception)]
        facts = [f"It extends `{bases[0].__name__}`."] if bases else []
        if issubclass(obj, FedAvg):
            facts.append(f"On the command line, it is ``--algorithm {obj()}``.")
        fields = [at for at, line in enumerate(lines) if line.startswith((":param", ":ivar", ".. rubric"))]
        at = fields[0] if fields else len(lines)
        lines[at:at] = ["", " ".join(facts), ""]


def public_objects() -> dict[str, Any]:
    modules = map(importlib.import_module, MODULES)
    return {f"{each.__name__}.{name}": getattr(each, name) for each in modules for name in each.__all__}


def require_every_name(_app: Sphinx, env: BuildEnvironment) -> None:
    for name in public_objects().keys() - env.domains.python_domain.objects.keys():
        logger.warning(f"{name} is public, but no page in docs/site/reference/ has it.")


def setup(app: Sphinx) -> None:
    app.add_directive("members", Members)
    app.add_directive("notes", Notes)
    app.connect("autodoc-process-signature", shorten_signature)
    app.connect("autodoc-process-docstring", extend_docstring, priority=600)  # After napoleon.
    app.connect("env-check-consistency", require_every_name)
