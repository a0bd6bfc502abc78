"""The optimizations, with one file for each family. They apply in the order in which they are imported here."""

import importlib

from .. import EXTENSIONS

for _module in (".settings", ".lean", ".graphs", ".threads", *EXTENSIONS, ".fast"):
    importlib.import_module(_module, __name__)
