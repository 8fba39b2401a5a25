"""Installs camml-jax's dependencies into a running notebook, such as one on Colab.

A plain `pip install` would upgrade JAX without its GPU or TPU plugin, and replace the NumPy that
the notebook has already loaded. This module runs before the dependencies exist, so it needs only
`packaging`, which comes with every notebook's kernel.
"""

import importlib
import os
import subprocess
import sys
from importlib import metadata

from packaging.requirements import Requirement

# Colab loads most of these at its start, and pairs JAX with the machine's drivers.
_HELD = "jax", "matplotlib", "numpy", "pandas", "pillow", "pyarrow", "scipy"
_replaced: set[str] = set()  # outlives a call, so that running the cell again is no way round


class RestartNeeded(Exception):
    """Stops the notebook, because it holds old code in memory."""

    def _render_traceback_(self) -> list[str]:
        return [str(self)]  # IPython shows this instead of a traceback


def set_up(*extras: str) -> None:
    """Installs what camml-jax needs, and prints the device that JAX will use.

    Call it after `%pip install --no-deps` of camml-jax itself. JAX's CUDA plugin or TPU library is
    upgraded together with JAX. Packages that are new enough are left as they are.

    Args:
        *extras: The names of optional parts to install as well, such as `"rl"`.

    Raises:
        RestartNeeded: If a package that was already loaded had to be replaced.
        RuntimeError: If pip fails.
    """
    needed, loaded = _requirements(extras), _loaded_files()
    wanted = [*map(str, needed), *_accelerators()]
    if _install([*wanted, *_holds(needed)]) and (complaint := _install(wanted)):
        raise RuntimeError(f"pip could not install what camml-jax needs:\n{complaint}")
    importlib.invalidate_caches()
    _replaced.update(name for path, (name, stamp) in loaded.items() if _stamp(path) != stamp)
    if _replaced:
        raise RestartNeeded(
            f"Please restart: {', '.join(sorted(_replaced))} had to be upgraded while loaded. On "
            "Colab, choose Runtime > Restart session and run all. Nothing will be installed twice."
        )
    import jax

    print(f"JAX {jax.__version__} runs on {jax.device_count()} x {jax.devices()[0].device_kind}.")


def _version(name: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=name)), None)


def _requirements(extras: tuple[str, ...]) -> list[Requirement]:
    needed = []
    for requirement in map(Requirement, metadata.requires("camml-jax") or []):
        marker, requirement.marker = requirement.marker, None
        if not marker or any(marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            needed.append(requirement)
    return needed


def _accelerators() -> list[str]:
    """Asks for JAX's own extras, which tie each plugin that is installed to JAX's version."""
    extras = ["tpu"] if _version("libtpu") else []
    for cuda in 12, 13:
        if _version(f"jax-cuda{cuda}-plugin"):
            # NVIDIA's libraries are pip's to upgrade only if they came from pip.
            extras.append(
                f"cuda{cuda}" if _version(f"nvidia-cudnn-cu{cuda}") else f"cuda{cuda}-local"
            )
    return [f"jax[{extra}]" for extra in extras]


def _holds(needed: list[Requirement]) -> list[str]:
    """Pins what is new enough, so that pip chooses the other packages' versions to suit."""
    return [
        f"{name}=={version}"
        for name in _HELD
        if (version := _version(name))
        and all(version in r.specifier for r in needed if r.name.lower() == name)
    ]


def _install(requirements: list[str]) -> str:
    """Returns pip's complaint, which is empty if it succeeded."""
    command = sys.executable, "-m", "pip", "install", "--quiet", *requirements
    ended = subprocess.run(command, capture_output=True, text=True)
    return f"{ended.stderr}(status {ended.returncode})" if ended.returncode else ""


def _loaded_files() -> dict[str, tuple[str, int | None]]:
    """Returns the package and the time stamp of each module's file."""
    paths = {name: getattr(m, "__dict__", {}).get("__file__") for name, m in [*sys.modules.items()]}
    return {path: (name.partition(".")[0], _stamp(path)) for name, path in paths.items() if path}


def _stamp(path: str) -> int | None:
    return os.stat(path).st_mtime_ns if os.path.exists(path) else None
