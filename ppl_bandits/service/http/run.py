"""What the command tells its workers, and how they report back."""

import json
import os
import pathlib
from typing import NamedTuple

TOKEN = "PPL_BANDITS_TOKEN"
_VARIABLE = "PPL_BANDITS_RUN"


class Run(NamedTuple):
    """One life of the service. Its `folder` is private, and ends with it."""

    file: str
    url: str
    workers: int
    folder: str

    def share(self) -> None:
        """Put it in the environment, which is all that uvicorn passes on to a worker."""
        os.environ[_VARIABLE] = json.dumps(self)
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = self.folder  # read when the library is imported

    @classmethod
    def shared(cls) -> "Run":
        """Undo `share`."""
        return cls(*json.loads(os.environ[_VARIABLE]))

    @property
    def ready(self) -> pathlib.Path:
        """A file that exists once any worker has served."""
        return pathlib.Path(self.folder, "ready")

    @property
    def failure(self) -> pathlib.Path:
        """A file that says why the service could not start."""
        return pathlib.Path(self.folder, "failure")
