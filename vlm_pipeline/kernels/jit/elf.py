"""Gives a function of this process the form of a shared library, on Linux."""

import ctypes
import mmap
import os
import platform
import struct

from vlm_pipeline.kernels.jit.loader import call_libc

ELF_HEADER, SEGMENT, SYMBOL, DYNAMIC = "<16sHHIQQQIHHHHHH", "<IIQQQQQQ", "<IBBHQQ", "<qQ"
ELF_64_LITTLE_ENDIAN, ET_DYN, MACHINES = b"\x7fELF\2\1\1", 3, {"x86_64": 62, "aarch64": 183}
PT_LOAD, PT_DYNAMIC, PT_GNU_STACK, READ_WRITE = 1, 2, 0x6474E551, 6
DT_NULL, DT_HASH, DT_STRTAB, DT_SYMTAB, DT_STRSZ, DT_SYMENT = 0, 4, 5, 6, 10, 11
GLOBAL_FUNCTION, SHN_ABS = 0x12, 0xFFF1


def library_for(name: str, address: int) -> str:
    """The path of a library without code, whose one symbol is a function that this process already has."""
    descriptor = call_libc("memfd_create", b"vlm-operators", 1)  # closed on exec; some Pythons lack os.memfd_create
    os.write(descriptor, _library(name, address))
    path = f"/proc/self/fd/{descriptor}"
    ctypes.CDLL(path)  # fails now if it cannot be loaded, and keeps the name valid even if the descriptor is closed
    return path


def _library(name: str, address: int) -> bytes:
    header_size, segment_size = struct.calcsize(ELF_HEADER), struct.calcsize(SEGMENT)
    symbols = bytes(struct.calcsize(SYMBOL)) + struct.pack(SYMBOL, 1, GLOBAL_FUNCTION, 0, SHN_ABS, address, 0)
    hashes = struct.pack("<6I", 1, 2, 1, 0, 0, 0)  # one bucket, which holds the one symbol
    names = f"\0{name}\0".encode().ljust(len(name) // 8 * 8 + 16, b"\0")
    symbols_at = header_size + 3 * segment_size
    hashes_at = symbols_at + len(symbols)
    names_at = hashes_at + len(hashes)
    tags = {DT_SYMTAB: symbols_at, DT_HASH: hashes_at, DT_STRTAB: names_at, DT_STRSZ: len(names)}
    tags |= {DT_SYMENT: struct.calcsize(SYMBOL), DT_NULL: 0}
    dynamic, dynamic_at = b"".join(struct.pack(DYNAMIC, *tag) for tag in tags.items()), names_at + len(names)
    spans = {PT_LOAD: (0, dynamic_at + len(dynamic), mmap.PAGESIZE), PT_DYNAMIC: (dynamic_at, len(dynamic), 8)}
    spans[PT_GNU_STACK] = (0, 0, 16)  # without it, the loader would make the stack executable
    segments = b"".join(
        struct.pack(SEGMENT, kind, READ_WRITE, start, start, start, size, size, alignment)
        for kind, (start, size, alignment) in spans.items()
    )
    sizes = (header_size, segment_size, len(spans), 0, 0, 0)
    header = struct.pack(
        ELF_HEADER, ELF_64_LITTLE_ENDIAN, ET_DYN, MACHINES[platform.machine()], 1, 0, header_size, 0, 0, *sizes
    )
    return header + segments + symbols + hashes + names + dynamic
