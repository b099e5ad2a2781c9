"""The file of a saved result. docs/scale.md describes the format."""

import hashlib
import json
import os
import pathlib
import tempfile

import numpy as np

from ppl_bandits.system.files import replacing
from ppl_bandits.system.lazy import xr

FORMAT = "ppl_bandits.Result"
VERSION = 1
_COMPARED = {"policy": "compared_policy", "run": "compared_run", "step": "checkpoint"}


def _checksum(whole: xr.Dataset) -> str:
    """Hash every variable and coordinate, whatever type a reader gives it."""
    hasher = hashlib.sha256()
    for name in sorted(whole.variables, key=str):
        x = whole[name]
        numeric = x.dtype.kind in "biuf" and x.size
        hasher.update(json.dumps([name, x.dims, x.shape]).encode())
        if numeric:
            hasher.update(np.where(x.isnull(), np.nan, x).astype("<f8").tobytes())
        else:
            hasher.update(json.dumps(x.values.ravel().tolist()).encode())
    return hasher.hexdigest()


def write(path: str | os.PathLike[str], data: xr.Dataset, fidelity: xr.Dataset | None) -> None:
    """Write both datasets as one."""
    whole = data if fidelity is None else data.merge(fidelity.rename(_COMPARED))
    whole = whole.drop_encoding().assign_attrs(
        format=FORMAT, version=VERSION, checksum=_checksum(whole)
    )
    # Beside a Dask client xarray writes only to a path, and HDF5 locks that path for itself.
    with replacing(path) as draft, tempfile.TemporaryDirectory() as folder:
        scratch = pathlib.Path(folder, "result.nc")
        whole.to_netcdf(scratch, engine="h5netcdf")
        draft.write(scratch.read_bytes())


def read(path: str | os.PathLike[str]) -> tuple[xr.Dataset, xr.Dataset | None]:
    """Undo `write`, and refuse a damaged file or a newer format."""
    with open(path, "rb") as file:
        try:
            whole = xr.load_dataset(file, engine="h5netcdf")
            if whole.attrs["format"] != FORMAT:
                raise KeyError(FORMAT)
            if whole.attrs["version"] <= VERSION and whole.attrs["checksum"] != _checksum(whole):
                raise ValueError("its checksum differs")
        except (OSError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise ValueError(
                f"{path} is damaged, or is not a saved result ({error!r}). Use another copy, or "
                "delete it and simulate again."
            ) from error
    if whole.attrs["version"] > VERSION:
        raise ValueError(
            f"{path} has format version {whole.attrs['version']}, newer than this release's "
            f"{VERSION}. Upgrade ppl_bandits to load it."
        )
    for name in {"misfit", "unchecked"}.difference(map(str, whole)):  # older files lack them
        whole[name] = xr.zeros_like(whole["reported"])
    if "checkpoint" not in whole.dims:
        return whole, None
    fidelity = whole.drop_dims([*_COMPARED, "problem"]).rename({v: k for k, v in _COMPARED.items()})
    return whole.drop_dims(_COMPARED.values()), fidelity.drop_attrs()
