"""Asks the Vulkan loader for its adapters. ONNX Runtime lists any display controller, with a driver or without."""

import ctypes
import struct
from typing import Any, NamedTuple

INSTANCE_CREATE_INFO, INSTANCE_CREATE_INFO_BYTES = 1, 64
PROPERTIES_BYTES = 4096  # room for VkPhysicalDeviceProperties
MAX_ADAPTERS = 64
INTEGRATED, DISCRETE, VIRTUAL, SOFTWARE = 1, 2, 3, 4
AMD = 0x1002


class PhysicalDevice(NamedTuple):
    name: str
    kind: int
    vendor: int
    driver_version: int


def adapters() -> list[PhysicalDevice]:
    """Empty without Linux's loader or a driver."""
    try:
        loader = ctypes.CDLL("libvulkan.so.1")
    except OSError:
        return []
    request = ctypes.create_string_buffer(struct.pack("i", INSTANCE_CREATE_INFO), INSTANCE_CREATE_INFO_BYTES)
    instance, count = ctypes.c_void_p(), ctypes.c_uint32(MAX_ADAPTERS)
    if loader.vkCreateInstance(request, None, ctypes.byref(instance)) != 0:
        return []
    try:
        found = (ctypes.c_void_p * MAX_ADAPTERS)()
        if loader.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), found) < 0:
            return []
        return [_describe(loader, adapter) for adapter in found[: count.value]]
    finally:
        loader.vkDestroyInstance(instance, None)


def _describe(loader: Any, adapter: int | None) -> PhysicalDevice:
    properties = ctypes.create_string_buffer(PROPERTIES_BYTES)
    loader.vkGetPhysicalDeviceProperties(ctypes.c_void_p(adapter), properties)
    _, driver_version, vendor, _, kind, name = struct.unpack_from("4Ii256s", properties)
    return PhysicalDevice(name.partition(b"\0")[0].decode(errors="replace"), kind, vendor, driver_version)
