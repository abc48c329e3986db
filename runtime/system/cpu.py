"""The kind of CPU, as far as it decides how an engine lays out its weights."""

from __future__ import annotations

import ctypes
import mmap
import platform
import sys
from functools import cache

from tightrope.runtime.system.linux import libc

_USUAL_PAGE_BYTES = 4096
_AT_HWCAP, _AT_HWCAP2 = 16, 26
# The instructions that engines choose kernels by, with their bits from Linux's arch/arm64/include/uapi/asm/hwcap.h.
_ARM_FEATURES = {
    _AT_HWCAP: {"ASIMDHP": 10, "ASIMDDP": 20, "SVE": 22},
    _AT_HWCAP2: {"SVE2": 1, "SVEI8MM": 9, "SVEBF16": 12, "I8MM": 13, "BF16": 14, "SME": 23, "SME2": 37},
}
_APPLE_FEATURES = ("I8MM", "BF16", "SME", "SME2")
# From glibc's bits/platform/x86.h: the leaf CPUID_INDEX_7_ECX_1, its usable bits of EAX, and x86_cpu_AVX_VNNI.
_VNNI_LEAF, _ACTIVE_EAX, _VNNI_BIT = 6, 4, 4


@cache
def cpu_identity() -> list[str]:
    """Give the CPU's kind and instruction sets, and the size of a page where that is unusual."""
    from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found,unused-ignore]

    features = {name for name, present in __cpu_features__.items() if present} | arm_features()
    if "AVX512VNNI" not in features and _has_avx_vnni():
        features.add("AVXVNNI")
    if mmap.PAGESIZE != _USUAL_PAGE_BYTES:
        features.add(f"pages of {mmap.PAGESIZE} bytes")
    return [platform.machine(), *sorted(features)]


@cache
def arm_features() -> frozenset[str]:
    """Give the features of an Arm CPU, most of which numpy does not report. Any other CPU has none."""
    if sys.platform == "darwin":
        from tightrope.runtime.system.macos import sysctl

        return frozenset(name for name in _APPLE_FEATURES if sysctl(f"hw.optional.arm.FEAT_{name}"))
    if sys.platform != "linux" or platform.machine() != "aarch64":
        return frozenset()
    getauxval = libc().getauxval
    getauxval.argtypes, getauxval.restype = [ctypes.c_ulong], ctypes.c_ulong
    return frozenset(
        name for entry, bits in _ARM_FEATURES.items() for name, bit in bits.items() if getauxval(entry) >> bit & 1
    )


def _has_avx_vnni() -> bool:
    """Ask glibc, from 2.33 on. CPUs such as the N100 have VNNI without AVX-512, and numpy does not report that."""
    get_leaf = getattr(libc(), "__x86_get_cpuid_feature_leaf", None) if sys.platform == "linux" else None
    if get_leaf is None:
        return False
    get_leaf.restype = ctypes.POINTER(ctypes.c_uint)
    return bool(get_leaf(_VNNI_LEAF)[_ACTIVE_EAX] >> _VNNI_BIT & 1)
