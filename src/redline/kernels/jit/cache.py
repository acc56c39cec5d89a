"""Numba's cache of compiled functions, made to survive damaged files and a full disk.

Numba still chooses the folder and the file names: an index (.nbi) for each function, and machine
code (.nbc) for each type of CPU. On its own it stops at a file that it cannot read or write, and
runs garbled machine code unchecked. Here the files go through `disk_cache` instead.
"""

import pickle
from contextlib import suppress
from pathlib import Path
from typing import Any

from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.ccallback import CFunc

from redline.kernels.disk_cache import read_cached, write_cached


class CachedFunction(CFunc):
    """A C function. Its `__qualname__` must change with anything that its code depends on."""

    _pyfunc: Any

    def enable_caching(self) -> None:
        with suppress(RuntimeError, OSError):  # Numba found no folder that it may write to
            self._cache = _Cache(self._pyfunc)


class _Cache(FunctionCache):
    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self._cache_file = _CheckedFiles(self._cache_path, self._impl.filename_base, None)

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):  # Numba first tries the folder, which may have filled up since
            super().save_overload(sig, data)


class _CheckedFiles(IndexDataCacheFile):
    # Machine code is stored with its key, because a rebuilt index may name the file of another
    # type of CPU, and the write that should replace that file may fail.
    def save(self, key: Any, data: Any) -> None:
        super().save(key, (key, data))

    def load(self, key: Any) -> Any:
        stored_key, data = super().load(key) or (None, None)
        return data if stored_key == key else None

    def _load_index(self) -> Any:
        return self._load_data(self._index_name) or {}

    def _save_index(self, overloads: Any) -> None:
        self._save_data(self._index_name, overloads)

    def _load_data(self, name: str) -> Any:
        data = read_cached(Path(self._data_path(name)))
        return data and pickle.loads(data)

    def _save_data(self, name: str, data: Any) -> None:
        write_cached(Path(self._data_path(name)), self._dump(data))
