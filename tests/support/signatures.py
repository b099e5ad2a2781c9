"""Lists the arguments of every public function, class and method.

`python tests/support/signatures.py` prints the list for the package that is importable.
"""

import inspect
import json

import ppl_bandits as pb


def _arguments(item):
    """Return those that may come by position, in order, and those that need their name."""
    found = [x for x in inspect.signature(item).parameters.values() if not x.name.startswith("_")]
    return [
        [x.name for x in found if (x.kind >= x.KEYWORD_ONLY) == named] for named in (False, True)
    ]


def signatures():
    found = {}
    for module in (pb, pb.envs, pb.extend, pb.models, pb.plots, pb.predictors, pb.sets):
        for name in module.__all__:
            item, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.ismodule(item) or (inspect.isclass(item) and issubclass(item, Exception)):
                continue
            found[path] = _arguments(item)
            for own, method in inspect.getmembers(item, callable) if inspect.isclass(item) else ():
                if not (own.startswith("_") or hasattr(tuple, own)):
                    found[f"{path}.{own}"] = _arguments(method)
    return found


if __name__ == "__main__":
    lines = (f"{json.dumps(path)}: {json.dumps(own)}" for path, own in signatures().items())
    print("{\n" + ",\n".join(lines) + "\n}")
