"""Puts machine code in memory, and gives a function the form of a shared library. For Linux on x86-64."""

import ctypes
import mmap
import os
import struct

ELF_HEADER, SEGMENT, SYMBOL, DYNAMIC = "<16sHHIQQQIHHHHHH", "<IIQQQQQQ", "<IBBHQQ", "<qQ"
ELF_64_LITTLE_ENDIAN, ET_DYN, EM_X86_64 = b"\x7fELF\2\1\1", 3, 62
PT_LOAD, PT_DYNAMIC, PT_GNU_STACK, READ_WRITE = 1, 2, 0x6474E551, 6
DT_NULL, DT_HASH, DT_STRTAB, DT_SYMTAB, DT_STRSZ, DT_SYMENT = 0, 4, 5, 6, 10, 11
GLOBAL_FUNCTION, SHN_ABS = 0x12, 0xFFF1


def keep_forever(thing: object) -> None:
    """Sessions still call their operators while the interpreter shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


def load_code(code: bytes) -> int:
    """The address of an executable copy, which is never writable at the same time."""
    memory = mmap.mmap(-1, len(code), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.write(code)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    _call_libc("mprotect", ctypes.c_void_p(address), ctypes.c_size_t(len(code)), mmap.PROT_READ | mmap.PROT_EXEC)
    keep_forever(memory)
    return address


def library_for(name: str, address: int) -> str:
    """The path of a library without code, whose one symbol is a function that this process already has."""
    descriptor = _call_libc("memfd_create", b"vlm-operators", 1)  # closed on exec; some Pythons lack os.memfd_create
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
    header = struct.pack(ELF_HEADER, ELF_64_LITTLE_ENDIAN, ET_DYN, EM_X86_64, 1, 0, header_size, 0, 0, *sizes)
    return header + segments + symbols + hashes + names + dynamic


def _call_libc(name: str, *arguments: object) -> int:
    result: int = getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result
