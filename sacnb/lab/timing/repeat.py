"""Write the `repeat.py` of an export: a script that measures the same again, on this computer or on another."""

from collections.abc import Mapping

from sacnb.core.aliases import NamedTexts

from .method import Method
from .timings import Timings

FILES = {"config", "demo", "run", "checkpoint"}
# Each export has a new folder, so a repeat overwrites nothing.
ENDING = """print(result)
print("The result, with its JSON file, is saved in", sacnb.export(result, "repeated"))
"""
WITHOUT_FILES = """try:
    workload = {from_files}
except sacnb.InputError as error:  # as on another computer
    print(error, "The same sizes are timed with made-up data and new weights.", sep="\\n")
    workload = {from_sizes}
"""


def script(own_code: str, body: str) -> str:
    """Return a script: `import sacnb`, any optimizations of the user's, and `body`, whose `result` it then saves."""
    start = f"import sacnb\n{own_code}\n\n\n" if own_code else "import sacnb\n\n"
    return start + body + ENDING


def keywords(arguments: Mapping[str, object]) -> list[str]:
    """Return the arguments as Python source. A name that is no identifier, as in an edited file, is left out."""
    return [f"{name}={value!r}" for name, value in arguments.items() if name.isidentifier()]


def call(function: str, *arguments: str) -> str:
    return f"sacnb.{function}({', '.join(arguments)})"


def _loading(result: Timings) -> str:
    """Return the statements that make the result's `workload`."""
    source = result.source if result.source.keys() & {"preset", "config", "demo"} else result.workload | result.source
    loading = call("load_workload", *keywords(source))
    if source.keys() & FILES:
        return WITHOUT_FILES.format(from_files=loading, from_sizes=call("load_workload", *keywords(result.workload)))
    return f"workload = {loading}\n"


def _options(result: Timings) -> list[str]:
    return keywords({name: value for name, value in vars(result.method).items() if value != getattr(Method, name)})


def _listed(variants: NamedTexts) -> str:
    """Return the variants as source: a list, or a dict if any has a label of its own."""
    return repr(list(variants) if list(variants) == list(variants.values()) else variants)


def repeat_code(result: Timings) -> str:
    """Return a script that repeats a comparison. It skips a variant that the computer cannot run."""
    variants = _listed({variant.label: variant.name for variant in result.variants[1:]})
    options = [*_options(result), "skip_refused=True"]
    timing = f"result = {call('bench', 'workload', variants, *options)}\n"
    if result.diagnosis and "run" in result.source:
        projecting = call("project", repr(result.source["run"]), variants, "workload=workload", *options)
        timing = f"if 'run' in workload.source:\n    result = {projecting}\nelse:\n    {timing}"
    if result.reference != "baseline":
        reference = repr(result.reference)
        timing += f"if {reference} in result.possible_references:\n    result = result.against({reference})\n"
    return script(result.own_code, _loading(result) + timing)


def sweep_code(point: Timings, variants: NamedTexts, axes: Mapping[str, list[int]]) -> str:
    """Return a script that repeats a sweep, given the result at any one of its points."""
    sweeping = call("sweep", "workload", _listed(variants), repr(axes), *_options(point))
    return script(point.own_code, f"{_loading(point)}result = {sweeping}\n")
