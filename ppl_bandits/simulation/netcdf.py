"""The file of a saved result. docs/scale.md describes the format."""

import hashlib
import json
import os
import pathlib
import tempfile
from typing import IO

import numpy as np

from ppl_bandits.system.files import replacing
from ppl_bandits.system.lazy import xr

FORMAT = "ppl_bandits.Result"
VERSION = 1
_COMPARED = {"policy": "compared_policy", "run": "compared_run", "step": "checkpoint"}
_OF_RUNS = ("policy", "run")
_DIMS = {
    **dict.fromkeys(["regret", "reward"], (*_OF_RUNS, "step")),
    **dict.fromkeys(["unhealthy", "seconds", "compile_seconds"], _OF_RUNS),
    **dict.fromkeys(["reported", "doubted", "misfit", "unchecked"], (*_OF_RUNS, "problem")),
}
_AMOUNTS = ("step", *(name for name, dims in _DIMS.items() if "step" not in dims))
"""What is finite and not negative, whatever values a user's environment gives."""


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


def _check_size(file: IO[bytes]) -> None:
    """Raise if the variables claim more bytes than the file has. `write` compresses nothing."""
    import h5py  # which is slow to import

    left = os.fstat(file.fileno()).st_size
    with h5py.File(file, "r") as root:
        for name in root:
            if not isinstance(root.get(name, getlink=True), h5py.HardLink):
                raise ValueError(f"{name!r} lies elsewhere")
            variable = root[name]
            if not isinstance(variable, h5py.Dataset) or variable.is_virtual or variable.external:
                raise ValueError(f"{name!r} is no plain variable")
            if variable.id.get_create_plist().get_nfilters():
                raise ValueError(f"{name!r} is compressed, which Result.save never does")
            left -= variable.nbytes
            if variable.dtype.hasobject and left >= 0:
                for place in np.ndindex(variable.shape):  # many may point to one long text
                    left -= len(variable[place])
                    if left < 0:
                        break
            if left < 0:
                raise ValueError(f"{name!r} claims more bytes than the file has")
    file.seek(0)


def _check_content(whole: xr.Dataset) -> None:
    """Raise unless a simulation could have given this, and add what older files lack."""
    if whole.attrs["checksum"] != _checksum(whole):
        raise ValueError("its checksum differs")
    for name in {"misfit", "unchecked"}.difference(map(str, whole)):
        whole[name] = xr.zeros_like(whole["reported"])
    for name, dims in _DIMS.items():
        if set(whole[name].dims) != set(dims):
            raise ValueError(f"{name!r} does not have the dims {dims}")
    for name in _AMOUNTS:
        values = whole[name].values
        if not (np.isfinite(values) & (values >= 0)).all():
            raise ValueError(f"{name!r} is negative or not finite")


def read(path: str | os.PathLike[str]) -> tuple[xr.Dataset, xr.Dataset | None]:
    """Undo `write`, and refuse a damaged file or a newer format."""
    with open(path, "rb") as file:
        try:
            _check_size(file)
            whole = xr.load_dataset(file, engine="h5netcdf")
            if whole.attrs["format"] != FORMAT:
                raise KeyError(FORMAT)
            if whole.attrs["version"] <= VERSION:
                _check_content(whole)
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
    if "checkpoint" not in whole.dims:
        return whole, None
    fidelity = whole.drop_dims([*_COMPARED, "problem"]).rename({v: k for k, v in _COMPARED.items()})
    return whole.drop_dims(_COMPARED.values()), fidelity.drop_attrs()
