"""Keeps the import paths of released modules that have moved."""

import sys

from ppl_bandits.inputs import hashing
from ppl_bandits.policies import theory
from ppl_bandits.system import files

for name, module in {"files": files, "hashing": hashing, "theory": theory}.items():
    sys.modules[f"ppl_bandits.{name}"] = module
    setattr(sys.modules["ppl_bandits"], name, module)
