"""Reading a checkpoint so that the host holds little more than what the model keeps of it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from safetensors import safe_open
from torch import Tensor

from replay.models.internals import files_opened_by


@contextmanager
def frugal_reading() -> Iterator[None]:
    """Make a `from_pretrained` in the block finish one tensor before it reads the next.

    Left alone, it reads every expert before it stacks the first, and keeps each page that it has touched mapped until
    the end. Together that is nearly three times the shard.
    """
    from accelerate.utils import patch_environment

    with patch_environment(HF_DEACTIVATE_ASYNC_LOAD="1"), files_opened_by(_File):
        yield


class _File:
    """A safetensors file whose slices are copies, each from a mapping of its own."""

    def __init__(self, path: str, **options: Any) -> None:
        self._path, self._options = path, options
        self._header = safe_open(path, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._header, name)

    def __enter__(self) -> Any:
        return self._header.__enter__()

    def __exit__(self, *details: Any) -> None:
        self._header.__exit__(*details)

    def get_slice(self, key: str) -> "_Slice":
        return _Slice(self, key, self._header.get_slice(key))

    def read(self, key: str, index: Any) -> Tensor:
        with safe_open(self._path, **self._options) as file:
            return file.get_slice(key)[index].clone()


class _Slice:
    def __init__(self, file: _File, key: str, described: Any) -> None:
        self._file, self._key = file, key
        self.get_shape, self.get_dtype = described.get_shape, described.get_dtype

    def __getitem__(self, index: Any) -> Tensor:
        return self._file.read(self._key, index)
