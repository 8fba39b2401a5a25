"""Executes the notebooks at a small setting as Colab would, with NumPy already imported.

`make notebooks` runs it in an environment made from colab.txt. It fails if a notebook fails, asks
for a restart, or leaves JAX's CUDA plugin at another version than JAX.
"""

import os
import sys
from importlib import metadata
from pathlib import Path

import nbclient
import nbformat

HERE = Path(__file__).resolve().parent
PRELOADED = "import matplotlib.pyplot, numpy, pandas, PIL.Image"
MATCHING = "jax", "jaxlib", "jax-cuda12-plugin", "jax-cuda12-pjrt"


def main(out):
    os.environ |= {"CAMML_PACKAGE": str(HERE.parent), "CAMML_SMALL": "1"}
    numpy = metadata.version("numpy")
    print(f"Python {sys.version.split()[0]}, from JAX {metadata.version('jax')} and NumPy {numpy}")
    for path in sorted(HERE.glob("*.ipynb")):
        print(f"Executing {path.name}", flush=True)
        notebook = nbformat.read(path, as_version=4)
        notebook.cells.insert(0, nbformat.v4.new_code_cell(PRELOADED))
        try:
            nbclient.execute(notebook, cwd=str(out))
        finally:
            nbformat.write(notebook, out / path.name)
    versions = {name: metadata.version(name) for name in (*MATCHING, "numpy")}
    print("Ended with", ", ".join(f"{name} {version}" for name, version in versions.items()))
    if len({versions[name] for name in MATCHING}) > 1:
        sys.exit("error: JAX and its CUDA plugin differ in version, so a GPU would go unused")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
