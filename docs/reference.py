"""Builds the reference from the docstrings, as `make reference` does: reference.py FOLDER"""

import importlib
import sys
import warnings
from pathlib import Path

import pdoc

import camml_jax

MODULES = [
    "camml_jax",
    "camml_jax.embed",
    "camml_jax.geometry",
    "camml_jax.meta",
    "camml_jax.nn",
    "camml_jax.nn.nnx",
    "camml_jax.optim",
    "camml_jax.pretrained",
    "camml_jax.problems",
    "camml_jax.rl",
    "camml_jax.tabular",
    "camml_jax.tasks",
    "camml_kernels",
]


def build(folder):
    for module in MODULES:
        importlib.import_module(module)  # MuJoCo cannot load under pdoc's own guards
    for name in camml_jax.__all__:
        getattr(camml_jax, name)  # pdoc reads only what has been imported
    warnings.filterwarnings("ignore", "Error parsing type annotation")  # it shows them as written
    pdoc.render.configure(docformat="google", show_source=False)
    pdoc.pdoc(*MODULES, output_directory=Path(folder))


if __name__ == "__main__":
    build(sys.argv[1])
