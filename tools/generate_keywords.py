"""Write the static types of the settings, which editors and type checkers need as text.

Run `make keywords` after changing a setting or adding a choice. A test fails while a file is stale.
"""

import subprocess
import sys
import textwrap
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from widefed.algorithms.compression import COMPRESSORS
from widefed.algorithms.distributions import DISTRIBUTIONS
from widefed.algorithms.faults import FAULTS
from widefed.algorithms.optimizers import OPTIMIZERS
from widefed.algorithms.privacy import MECHANISMS
from widefed.algorithms.registry import AGGREGATORS, ALGORITHMS
from widefed.algorithms.schedules import SCHEDULES
from widefed.api.setting_types import OBJECT_TYPES
from widefed.api.signatures import keyword_for, run_keywords
from widefed.callbacks.trackers import TRACKERS
from widefed.config.settings import (
    FILE_SETTINGS,
    NONE,
    OFF_WITH_NONE,
    PATH_SETTINGS,
    PER_CLIENT_SETTINGS,
    Accepts,
    Settings,
)
from widefed.data.augmentation import AUGMENTATIONS
from widefed.data.named import NAMED_SETS
from widefed.data.partitions import PARTITIONS, Natural
from widefed.data.problems import PROBLEMS
from widefed.deployment.deployable import REFUSED
from widefed.engine.metrics import METRICS
from widefed.models.builtin import MODELS
from widefed.models.families import FAMILIES
from widefed.models.initialisation import INITIALISATIONS
from widefed.research.flow.settings import EXPERIMENTS
from widefed.research.reproduce import catalogue
from widefed.setup.losses import LOSSES

PACKAGE = Path(__file__).parents[1] / "src" / "widefed"
NOTICE = "`make keywords` writes this file. Do not edit it."
# A comparison chooses for itself when each way stops.
NOT_FOR_COMPARE = ("keep", "patience")
# The built-in names of the settings that also take other text, such as parameters or a path.
NAMES = {
    "data": [*NAMED_SETS, *PROBLEMS],
    "partition": [*PARTITIONS, Natural.name],
    "augment": [*AUGMENTATIONS],
    "model": [*MODELS, *FAMILIES],
    "init": [*INITIALISATIONS],
    "freeze": ["backbone"],
    "loss": [name for name in LOSSES if name != "gap"],  # A generated problem sets that one itself.
    "algorithm": [*ALGORITHMS],
    "aggregate": [*AGGREGATORS],
    "metrics": [*METRICS],
    "log": [*TRACKERS],
    "optimizer": [*OPTIMIZERS],
    "lr_schedule": [*SCHEDULES],
    "compress": [*COMPRESSORS],
    "privacy": [NONE, *MECHANISMS],
    "faults": [NONE, *FAULTS],
    **{name: [*DISTRIBUTIONS] for name in PER_CLIENT_SETTINGS},
}


def members(annotation: Any) -> list[str]:
    """The source text of each type that a field with this annotation takes from Python."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return members(next((each.type for each in arguments if isinstance(each, Accepts)), arguments[0]))
    if origin in (Union, UnionType):
        return [text for each in arguments if each is not NoneType for text in members(each)]
    if origin is Literal:
        return [literal(arguments)]
    if origin is list:  # An experiment of flow also takes a list as text, or one item of it.
        (item,) = members(arguments[0])
        return ["str", item, f"Iterable[{item}]"]
    if origin:
        return [f"{origin.__name__}[{', '.join(' | '.join(members(each)) for each in arguments)}]"]
    return [annotation.__name__]


def literal(values: Iterable[str]) -> str:
    return f"Literal[{', '.join(map(repr, values))}]"


def optional(types: Iterable[str]) -> str:
    return " | ".join([*dict.fromkeys(types), "None"])


def field_members(field: FieldInfo) -> list[str]:
    return members(field.rebuild_annotation())


def names_alias(setting: str) -> str:
    return f"{setting.title().replace('_', '')}Name"


def setting_type(name: str, with_objects: bool) -> str:
    types = [f"choices.{names_alias(name)}"] if name in NAMES else []
    types += field_members(Settings.model_fields[name])
    if name in OFF_WITH_NONE and "str" not in types:
        types.append(literal([NONE]))
    if name in PATH_SETTINGS:
        types = ["PathLike" if each == "str" else each for each in types]
    # A built-in algorithm deploys as an object too, because it can be spelled.
    if name in OBJECT_TYPES and (with_objects or name == "algorithm"):
        types.append(OBJECT_TYPES[name].alias)
    return optional(types)


def docstring(text: str) -> str:
    return textwrap.indent(textwrap.fill(f'"""{text}"""', 103, break_on_hyphens=False), " " * 4)


def typed_dict(name: str, base: str, summary: str, fields: Mapping[str, tuple[str, str]]) -> str:
    """`fields` has each key's type and description."""
    lines = [f"class {name}({base}, total=False):", docstring(summary), ""]
    for key, (annotation, description) in fields.items():
        lines += [f"    {key}: {annotation}", *([docstring(description)] if description else [])]
    return "\n".join(lines)


def choices_module() -> str:
    aliases = "\n".join(f"{names_alias(setting)} = {literal(names)}" for setting, names in NAMES.items())
    table = ", ".join(f"{setting!r}: {names_alias(setting)}" for setting in NAMES)
    return f'''"""The built-in names that settings take. This loads without PyTorch.\n\n{NOTICE}\n"""
from typing import Literal
{aliases}
BUILT_IN_NAMES = {{{table}}}
FlowExperiment = {literal(EXPERIMENTS)}
PublishedExperiment = {literal(catalogue.EXPERIMENTS)}
'''


def keywords_module() -> str:
    def fields(names: Iterable[str], with_objects: bool = False) -> dict[str, tuple[str, str]]:
        keywords = run_keywords(with_objects)
        return {name: (setting_type(name, with_objects), keywords[name].description) for name in names}

    others = [name for name in Settings.model_fields if name not in FILE_SETTINGS]
    shared = [name for name in others if name not in (*REFUSED, *OBJECT_TYPES, *NOT_FOR_COMPARE)]
    own = [name for name in others if name not in shared]
    deployed = [name for name in own if name not in REFUSED]
    compared = [name for name in own if name not in NOT_FOR_COMPARE]
    classes = [
        ("FileSettings", "TypedDict", "The settings of `predict`.", fields(FILE_SETTINGS)),
        ("_SharedSettings", "FileSettings", "What `run` and `deploy` take alike.", fields(shared)),
        ("DeploySettings", "_SharedSettings", "The settings of `deploy`.", fields(deployed)),
        (
            "CompareSettings",
            "_SharedSettings",
            "The settings of `compare`.",
            fields(compared, with_objects=True),
        ),
        (
            "RunSettings",
            "CompareSettings",
            "The settings of `run`, `sweep`, `compare`, `advise` and `audit`, as the type of a dict.",
            fields(NOT_FOR_COMPARE),
        ),
    ]
    aliases = ", ".join(["PathLike", *(each.alias for each in OBJECT_TYPES.values())])
    header = f'''"""The settings as typed keywords.\n\n{NOTICE}\n"""
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict
from widefed.api.setting_types import {aliases}
from widefed.config import choices
'''
    return "\n".join([header, *(typed_dict(*each) for each in classes)])


def flow_keywords_module() -> str:
    classes, overloads = [], []
    types: dict[str, list[str]] = {}
    for experiment, model in EXPERIMENTS.items():
        fields = {}
        for name, field in model.model_fields.items():
            fields[name] = optional(field_members(field)), keyword_for(field).description
            types.setdefault(name, []).extend(field_members(field))
        classes.append(typed_dict(model.__name__, "TypedDict", str(model.__doc__), fields))
        overloads.append(
            f"@overload\ndef flow(experiment: {literal([experiment])}, config: PathLike | None = None, *, "
            f"out: PathLike | None = None, progress: Progress = True, **settings: Unpack[{model.__name__}]"
            f") -> FlowResult:\n{docstring(str(model.__doc__))}"
        )
    merged = {name: (optional(each), "") for name, each in types.items()}
    classes.append(typed_dict("AnyFlowSettings", "TypedDict", "The settings of all experiments.", merged))
    header = f'''"""The typed keywords of each experiment of `flow`.\n\n{NOTICE}\n"""
# mypy: disable-error-code="no-overload-impl"
from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal, TypedDict, Unpack, overload
from widefed.api.arguments import Progress
from widefed.api.setting_types import PathLike
from widefed.research.flow.result import FlowResult
'''
    guard = "# A type checker takes these for `widefed.flow`.\nif TYPE_CHECKING:"
    return "\n".join([header, *classes, guard, textwrap.indent("\n".join(overloads), " " * 4)]) + "\n"


def generated_files() -> dict[Path, str]:
    """Each file's source, before it is formatted."""
    sources = {
        "config/choices.py": choices_module(),
        "api/keywords.py": keywords_module(),
        "api/flow_keywords.py": flow_keywords_module(),
    }
    return {PACKAGE / name: source for name, source in sources.items()}


if __name__ == "__main__":
    for path, source in (files := generated_files()).items():
        path.write_text(source, encoding="utf-8")
    for command in (["format"], ["check", "--fix"], ["format"]):
        subprocess.run([sys.executable, "-m", "ruff", *command, "--quiet", *files], check=True)
