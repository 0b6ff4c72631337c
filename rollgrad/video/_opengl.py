"""Lets MuJoCo render on Linux without a display, and in a process that holds TensorFlow."""

import contextlib
import ctypes
import ctypes.util
import glob
import importlib
import os
import sys
from typing import Any

_CONTEXT_MODULES = {"mujoco.gl_context", "mujoco.rendering.classic.gl_context"}


def prepare(env: Any) -> None:
    """Runs where `env` lives, before its first frame.

    An environment may keep a model anywhere, so any process that has loaded MuJoCo is prepared.
    """
    if sys.platform != "linux" or "mujoco" not in sys.modules:
        return
    if "tensorflow" in sys.modules:
        _load_mesa_apart()
    if not {"DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL"} & set(os.environ):
        if backend := _backend_without_display():
            os.environ["MUJOCO_GL"] = backend
            # Gymnasium reads that when it renders, but MuJoCo's own renderer read it on loading.
            for name in sys.modules.keys() & _CONTEXT_MODULES:
                importlib.reload(sys.modules[name])
        elif hasattr(getattr(env, "unwrapped", env), "mujoco_renderer"):
            raise OSError(
                "Without a display, MuJoCo renders through OSMesa or EGL, and neither is "
                "installed. On Debian or Ubuntu, run: apt-get install libosmesa6"
            )


def _backend_without_display() -> str | None:
    for backend, library in (("osmesa", "OSMesa"), ("egl", "EGL")):
        if ctypes.util.find_library(library):
            return backend
    return None


def _load_mesa_apart() -> None:
    # TensorFlow exports its own LLVM. Mesa's software renderer would bind to that one and crash.
    drivers = glob.glob("/usr/lib*/dri/swrast_dri.so") + glob.glob("/usr/lib/*/dri/swrast_dri.so")
    for library in ("libOSMesa.so.8", "libEGL_mesa.so.0", *drivers):
        with contextlib.suppress(OSError):
            ctypes.CDLL(library, os.RTLD_DEEPBIND)
