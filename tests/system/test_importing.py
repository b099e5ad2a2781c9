"""The package loads JAX with the first name that needs it, however that name is reached."""

import ast
import importlib
import pathlib
import pickle
import subprocess
import sys

import pytest

import ppl_bandits as pb

THREADS = """
import sys, threading
from concurrent.futures import ThreadPoolExecutor
import ppl_bandits as pb
assert set(pb.__all__) <= set(dir(pb)) and issubclass(pb.StoreError, OSError)
assert not hasattr(pb, "Agnet")
assert not {"jax", "numpyro", "equinox"} & set(sys.modules)
together = threading.Barrier(len(pb.__all__))
with ThreadPoolExecutor(len(pb.__all__)) as threads:
    list(threads.map(lambda name: (together.wait(), getattr(pb, name)), pb.__all__))
"""


def test_threads_may_be_the_first_to_touch_any_names():
    subprocess.run([sys.executable, "-c", THREADS], check=True, timeout=120)


def test_each_name_is_the_one_that_a_type_checker_sees():
    found = {}
    for node in ast.walk(ast.parse(pathlib.Path(pb.__file__).read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("ppl_bandits"):
            module = importlib.import_module(node.module)
            found |= {x.name: getattr(module, x.name) for x in node.names if not x.asname}
    assert found == {name: getattr(pb, name) for name in pb.__all__}


@pytest.mark.verify
def test_a_pickle_may_be_the_first_to_load_the_library():
    agent = pb.Agent(pb.Thompson(pb.models.bernoulli), ["a"])
    code = "import pickle, sys; assert pickle.load(sys.stdin.buffer).choose().arm == 'a'"
    subprocess.run([sys.executable, "-c", code], input=pickle.dumps(agent), check=True)
