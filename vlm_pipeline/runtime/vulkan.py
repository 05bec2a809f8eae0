"""Asks the Vulkan loader for its adapters. ONNX Runtime lists any display controller, with a driver or without."""

import ctypes
import struct
from typing import Any

INSTANCE_CREATE_INFO, INSTANCE_CREATE_INFO_BYTES = 1, 64
PROPERTIES_BYTES, TYPE_OFFSET = 4096, 16  # room for VkPhysicalDeviceProperties, and where its deviceType lies
MAX_ADAPTERS = 64
HARDWARE_TYPES = {1, 2, 3}  # integrated, discrete and virtual GPUs; 4 is a software renderer


def adapter_types() -> set[int]:
    return set(adapters().values())


def adapters() -> dict[str, int]:
    """Each one's name and type. Empty without Linux's loader or a driver."""
    try:
        loader = ctypes.CDLL("libvulkan.so.1")
    except OSError:
        return {}
    request = ctypes.create_string_buffer(struct.pack("i", INSTANCE_CREATE_INFO), INSTANCE_CREATE_INFO_BYTES)
    instance, count = ctypes.c_void_p(), ctypes.c_uint32(MAX_ADAPTERS)
    if loader.vkCreateInstance(request, None, ctypes.byref(instance)) != 0:
        return {}
    try:
        found = (ctypes.c_void_p * MAX_ADAPTERS)()
        if loader.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), found) < 0:
            return {}
        return dict(_describe(loader, adapter) for adapter in found[: count.value])
    finally:
        loader.vkDestroyInstance(instance, None)


def _describe(loader: Any, adapter: int | None) -> tuple[str, int]:
    properties = ctypes.create_string_buffer(PROPERTIES_BYTES)
    loader.vkGetPhysicalDeviceProperties(ctypes.c_void_p(adapter), properties)
    kind, name = struct.unpack_from("i256s", properties, TYPE_OFFSET)
    return name.partition(b"\0")[0].decode(errors="replace"), kind
