"""The built-in optimizations, grouped by family. They are applied in the order in which they are imported here."""

import importlib

from .. import EXTENSIONS

for _module in (".settings", ".lean", ".graphs", ".threads", *EXTENSIONS, ".fast"):
    importlib.import_module(_module, __name__)
