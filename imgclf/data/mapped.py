"""Row access to large memory-mapped arrays with bounded resident memory."""

import mmap
from typing import Any

import numpy as np

_MIN_UNMAPPED_BYTES = 2**28
_HUGE_PAGE_BYTES = 2**21  # A page fault can map this many bytes around the accessed address.


class _UnmappingArray(np.ndarray):
    """Indexing copies the selected rows, then unmaps their pages, which remain in the OS page cache."""

    mapping: mmap.mmap | None = None  # Not inherited by views, which index normally.
    data_offset = 0  # Byte offset of the first row in `mapping`.

    def __getitem__(self, index: Any) -> Any:
        array = np.asarray(self)
        row_index, *inner_index = index if isinstance(index, tuple) and index else (index,)
        row_indices = (
            np.arange(*row_index.indices(len(self))) if isinstance(row_index, slice) else np.asarray(row_index)
        )
        if (
            self.mapping is None
            or row_indices.dtype.kind not in "iu"
            or not all(type(item) is slice for item in inner_index)
        ):
            return array[index]
        result = np.empty((row_indices.size, *array[0][*inner_index].shape), self.dtype)
        for result_row, array_row in enumerate(row_indices.ravel().tolist()):
            result[result_row] = array[array_row, *inner_index]
            row_offset = self.data_offset + array_row % len(self) * self.strides[0]
            start_offset = max(row_offset - _HUGE_PAGE_BYTES, 0) // mmap.PAGESIZE * mmap.PAGESIZE
            byte_count = row_offset - start_offset + self.strides[0] + _HUGE_PAGE_BYTES
            self.mapping.madvise(mmap.MADV_DONTNEED, start_offset, byte_count)
        return result.reshape(*row_indices.shape, *result.shape[1:])


def limit_resident_memory(array: np.memmap) -> np.ndarray:
    """Returns a view of the read-only `array` whose resident memory does not grow as its rows are read."""
    if array.nbytes < _MIN_UNMAPPED_BYTES or not hasattr(mmap, "MADV_DONTNEED"):
        return np.asarray(array)  # Indexing an np.memmap is several times slower.
    view = array.view(_UnmappingArray)
    assert isinstance(array.base, mmap.mmap)
    view.mapping, view.data_offset = array.base, array.offset % mmap.ALLOCATIONGRANULARITY
    return view
