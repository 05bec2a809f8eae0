"""Puts machine code in memory."""

import ctypes
import mmap
import os
import sys

if sys.platform == "win32":
    from vlm_pipeline.runtime import paging

PAGE_EXECUTE_READ = 0x20


def keep_forever(thing: object) -> None:
    """Sessions still call their operators while the interpreter shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


def load_code(code: bytes) -> int:
    """The address of an executable copy, which is never writable at the same time."""
    if sys.platform == "win32":
        address = ctypes.memmove(
            paging.allocate(None, len(code), paging.MEM_RESERVE | paging.MEM_COMMIT), code, len(code)
        )
        span, kernel = (ctypes.c_void_p(address), ctypes.c_size_t(len(code))), ctypes.WinDLL("kernel32")
        if not kernel.VirtualProtect(*span, PAGE_EXECUTE_READ, ctypes.byref(ctypes.c_uint32())):
            raise ctypes.WinError()
    else:
        keep_forever(memory := mmap.mmap(-1, len(code), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))
        memory.write(code)
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        span = ctypes.c_void_p(address), ctypes.c_size_t(len(code))
        call_libc("mprotect", *span, mmap.PROT_READ | mmap.PROT_EXEC)
        if sys.platform == "darwin":  # Linux does it unasked
            ctypes.CDLL(None).sys_icache_invalidate(*span)
    return address


def call_libc(name: str, *arguments: object) -> int:
    result: int = getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result
