"""Address space that takes memory only where it is used."""

import ctypes
import mmap
import sys
import weakref
from contextlib import suppress

NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # MAP_NORESERVE, which Python names from 3.13
MEM_COMMIT, MEM_RESERVE, MEM_DECOMMIT, MEM_RELEASE, PAGE_READWRITE = 0x1000, 0x2000, 0x4000, 0x8000, 4


def _whole_pages(start: int, size: int) -> tuple[int, int]:
    first = start + -start % mmap.PAGESIZE
    return first, (start + size) // mmap.PAGESIZE * mmap.PAGESIZE - first


if sys.platform == "win32":
    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.VirtualAlloc.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_uint32, ctypes.c_uint32)
    _kernel.VirtualAlloc.restype = ctypes.c_void_p
    _kernel.VirtualFree.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_uint32)

    def allocate(address: int | None, size: int, kind: int, protection: int = PAGE_READWRITE) -> int:
        if not (start := _kernel.VirtualAlloc(address, size, kind, protection)):
            raise ctypes.WinError(ctypes.get_last_error())
        return int(start)

    class Reservation:
        """Windows would count all of a map against its page file, so pages are committed by hand."""

        def __init__(self, size: int) -> None:
            self._start = allocate(None, size, MEM_RESERVE)
            self.buffer = (ctypes.c_char * size).from_address(self._start)
            weakref.finalize(self.buffer, _kernel.VirtualFree, self._start, 0, MEM_RELEASE).atexit = False

        def commit(self, start: int, size: int) -> None:
            allocate(self._start + start, size, MEM_COMMIT)

        def hand_back(self, start: int, size: int) -> None:
            first, size = _whole_pages(start, size)
            if size > 0:
                _kernel.VirtualFree(self._start + first, size, MEM_DECOMMIT)

else:

    class Reservation:
        def __init__(self, size: int) -> None:
            self.buffer = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | NO_RESERVE)
            if sys.platform == "linux":
                with suppress(OSError):  # kernels built without huge pages refuse the advice
                    self.buffer.madvise(mmap.MADV_NOHUGEPAGE)

        def commit(self, start: int, size: int) -> None:
            """Call it before touching a range. Here the first write does the work."""

        def hand_back(self, start: int, size: int) -> None:
            """Give the whole pages of a range back to the system."""
            first, size = _whole_pages(start, size)
            if size > 0:
                self.buffer.madvise(mmap.MADV_FREE if sys.platform == "darwin" else mmap.MADV_DONTNEED, first, size)
