"""The names of Level Zero's error codes, as in its header ze_api.h."""

import re

_RUNS = {
    0x70000001: "DEVICE_LOST OUT_OF_HOST_MEMORY OUT_OF_DEVICE_MEMORY MODULE_BUILD_FAILURE "
    "MODULE_LINK_FAILURE DEVICE_REQUIRES_RESET DEVICE_IN_LOW_POWER_STATE",
    0x70010000: "INSUFFICIENT_PERMISSIONS NOT_AVAILABLE",
    0x70020000: "DEPENDENCY_UNAVAILABLE",
    0x78000001: "UNINITIALIZED UNSUPPORTED_VERSION UNSUPPORTED_FEATURE INVALID_ARGUMENT INVALID_NULL_HANDLE "
    "HANDLE_OBJECT_IN_USE INVALID_NULL_POINTER INVALID_SIZE UNSUPPORTED_SIZE UNSUPPORTED_ALIGNMENT "
    "INVALID_SYNCHRONIZATION_OBJECT INVALID_ENUMERATION UNSUPPORTED_ENUMERATION UNSUPPORTED_IMAGE_FORMAT "
    "INVALID_NATIVE_BINARY INVALID_GLOBAL_NAME INVALID_KERNEL_NAME INVALID_FUNCTION_NAME "
    "INVALID_GROUP_SIZE_DIMENSION INVALID_GLOBAL_WIDTH_DIMENSION INVALID_KERNEL_ARGUMENT_INDEX "
    "INVALID_KERNEL_ARGUMENT_SIZE INVALID_KERNEL_ATTRIBUTE_VALUE INVALID_MODULE_UNLINKED "
    "INVALID_COMMAND_LIST_TYPE OVERLAPPING_REGIONS",
    0x7FFFFFFE: "UNKNOWN",
}
_NAMES = {code: name for first, run in _RUNS.items() for code, name in enumerate(run.split(), first)}
_CODE = re.compile(r"\b(?:(?:0x)?(7[08f][0-9a-f]{6})|([12]\d{9}))\b", re.IGNORECASE)
_CONTEXT = re.compile(r"\bze[A-Z_]|ZE_|[Ll]evel.?[Zz]ero|\bL0\b")


def name_codes(text: str) -> str:
    """The text with each code's name after it, if the text is about Level Zero."""

    def named(match: re.Match[str]) -> str:
        name = _NAMES.get(int(match[1], 16) if match[1] else int(match[2]))
        return f"{match[0]} (ZE_RESULT_ERROR_{name})" if name and name not in text else match[0]

    return _CODE.sub(named, text) if _CONTEXT.search(text) else text
