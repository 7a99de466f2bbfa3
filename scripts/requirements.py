"""Prints the requirements that pyproject.toml states for one purpose: build, test or a group."""

import ctypes
import os
import sys
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def nvrtc_extra() -> str:
    """The one whose cubins this machine's driver can load."""
    version = ctypes.c_int()
    try:
        driver = ctypes.CDLL(os.environ.get("TILEATTN_DRIVER") or "libcuda.so.1")
    except OSError:
        return "cu13"
    driver.cuDriverGetVersion(ctypes.byref(version))
    return "cu12" if version.value // 1000 == 12 else "cu13"


settings = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text("utf-8"))
project = settings["project"]
extras = project["optional-dependencies"]
requirements = {
    "build": settings["build-system"]["requires"] + project["dependencies"] + extras[nvrtc_extra()],
    "test": extras["test"],
    **settings["dependency-groups"],
}
print(*requirements[sys.argv[1]], sep="\n")
