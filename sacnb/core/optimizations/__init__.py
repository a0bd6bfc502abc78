"""The built-in optimizations, grouped by family. They are applied in the order in which they are imported here.

The other parts import the names of the catalogue and of variants from this module.
"""

import importlib

from .. import EXTENSIONS
from .catalogue import (
    CATALOGUE,
    FORKS,
    Entry,
    Optimization,
    Option,
    Recipe,
    imported_file,
    register_entries,
    run_imports,
    strategies_touched,
)
from .variants import (
    Variant,
    build,
    check_variant,
    fallible_part,
    finish_building,
    inexact_parts,
    on_device,
    own_optimizations,
    parse,
    parts_of,
    resolve,
    variant_name,
    why_not,
)

for _module in (".settings", ".lean", ".graphs", ".threads", ".precision", *EXTENSIONS, ".fast"):
    importlib.import_module(_module, __name__)
