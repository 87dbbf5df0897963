"""Data sets that are not bundled, and are found in a local directory or downloaded."""

import hashlib
import os
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fairveil.mechanisms.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

DATA_DIRECTORY_VARIABLE, MIRROR_VARIABLE = "FAIRVEIL_DATA", "FAIRVEIL_MIRROR"


@dataclass(frozen=True)
class RemoteDataset:
    """The source of one data set. `patterns` match its usual file names, in lower case.

    `checksum` covers the numbers and not the file, so any faithful export passes.
    """

    name: str
    patterns: tuple[str, ...]
    url: str | None = None
    checksum: str | None = None

    def find_local_file(self) -> Path | None:
        """Return the file in the data directory or else in the download cache, or None."""
        if directory_name := os.environ.get(DATA_DIRECTORY_VARIABLE):
            if not (directory := Path(directory_name).expanduser()).is_dir():
                raise InputError(
                    f"there is no folder {directory_name!r}.", key=DATA_DIRECTORY_VARIABLE
                )
            patterns = (*self.patterns, f"{self.name}.csv*")
            for path in sorted(directory.iterdir()):
                if any(fnmatch(path.name.lower(), pattern) for pattern in patterns):
                    return path
        return self._cache_path if self._cache_path.exists() else None

    def fetch_file(self) -> Path:
        """Return the path of a local copy, downloading one if necessary."""
        if path := self.find_local_file():
            return path
        hint = (
            f"Put it in a folder as {self.name}.csv, and name the folder in "
            f"{DATA_DIRECTORY_VARIABLE}."
        )
        if not self.url:
            raise InputError(
                f"{self.name} cannot be downloaded.", key="population.dataset", hint=hint
            )
        import pooch

        mirror = os.environ.get(MIRROR_VARIABLE)
        url = f"{mirror.rstrip('/')}/{self._cache_path.name}" if mirror else self.url
        pooch.get_logger().setLevel("WARNING")
        try:
            return Path(pooch.retrieve(url, None, self._cache_path.name, self._cache_path.parent))
        except (OSError, ValueError) as error:
            raise InputError(
                f"cannot download {url}: {error}.", key="population.dataset", hint=hint
            ) from None

    def read_columns(self, names: tuple[str, ...]) -> pd.DataFrame:
        """Return the columns `names`, without verifying a checksum."""
        return self._read_csv(self.fetch_file(), usecols=list(names))

    def read_integer_columns(self, names: tuple[str, ...]) -> pd.DataFrame:
        """Return the file's last columns under `names`, with the rows sorted by their hash.

        If the checksum differs, delete any cached download and raise `InputError`.
        """
        import numpy as np
        import pandas as pd

        path = self.fetch_file()
        try:
            values = self._read_csv(path).iloc[:, -len(names) :].to_numpy("<i8")
            row_hashes = values.astype("u8") @ np.cumprod(
                np.full(values.shape[1], 2654435761, "u8")
            )
            values = values[np.argsort(row_hashes, kind="stable")]
            is_intact = hashlib.sha256(values.tobytes()).hexdigest() == self.checksum
        except ValueError, TypeError:
            is_intact = False
        if not is_intact:
            if path == self._cache_path:
                path.unlink()
            raise InputError(
                f"{path} does not have the checksum of {self.name}.", key="population.dataset"
            )
        return pd.DataFrame(values, columns=names)

    @property
    def _cache_path(self) -> Path:
        import pooch

        return Path(pooch.os_cache("fairveil"), f"{self.name}.csv")

    def _read_csv(self, path: Path, **options: Any) -> pd.DataFrame:
        """Call `pandas.read_csv`, and raise any failure as an `InputError`."""
        import pandas as pd

        try:
            return pd.read_csv(path, **options)
        except (ValueError, OSError, EOFError) as error:
            raise InputError(
                f"cannot read {path} as {self.name}: {error}", key="population.dataset"
            ) from None
