"""Compiles every kernel for the H100 and the A100 without a GPU, and reports its registers.

Needs JAX's CUDA plugin and `ptxas`. Exits 1 if a kernel spills at one of the papers' shapes.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import jax
from jax.experimental import topologies

from benchmarks import operations, timing
from benchmarks.gpu_check import SHAPES
from camml_experiments.tuning.command import OPERATIONS
from camml_kernels import cards

CARDS = {"H100": 9, "A100": 8}


class Card(jax.sharding.AbstractDevice):
    @property
    def compute_capability(self):
        return f"{CARDS[self.device_kind.removeprefix('NVIDIA ')]}.0"


def absent_gpu(name, major):
    config = f"""
      gpu_device_info {{
        threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
        shared_memory_per_block: 49152 shared_memory_per_block_optin: 166912
        shared_memory_per_core: 167936 core_count: 108 fpus_per_core: 64
        block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
        memory_bandwidth: 2000000000000 l2_cache_size: 41943040 clock_rate_ghz: 1.4
        device_memory_size: 80000000000 registers_per_core_limit: 65536
        registers_per_block_limit: 65536 cuda_compute_capability {{ major: {major} }}
      }}
      platform_name: "CUDA" device_description_str: "NVIDIA {name}"
    """
    topology = topologies.get_topology_desc("gpu", "cuda", target_config=config, topology="1x1x1")
    return jax.sharding.SingleDeviceSharding(topology.devices[0])


def assemble(ptx, major):
    """Returns `ptxas`'s report. Mosaic's own is for an H100 whenever there is no GPU to ask."""
    (target,) = re.findall(rf"^\.target (sm_{major}0a?)$", ptx.read_text(), re.M)
    wheel = Path(sysconfig.get_path("purelib"), "nvidia/cu13/bin")
    ptxas = shutil.which("ptxas", path=f"{wheel}{os.pathsep}{os.environ['PATH']}")
    command = ptxas, "--verbose", f"--gpu-name={target}", ptx, "-o", ptx.with_suffix(".cubin")
    return subprocess.run(command, check=True, capture_output=True, text=True).stderr


def usage(function, args, sharding):
    """Returns the most registers and spilled bytes among the function's kernels."""
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), args)
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"MOSAIC_GPU_DUMP_PTX": "1", "MOSAIC_GPU_DUMP_TO": folder}
        # Lowering reads the architecture from the abstract mesh, not from the arguments.
        card = Card(next(iter(sharding.device_set)).device_kind, None, "gpu")
        with jax.sharding.use_abstract_mesh(
            jax.sharding.AbstractMesh((), (), abstract_device=card)
        ):
            jax.jit(function).lower(*shapes).compile()
        major = int(card.compute_capability[0])
        report = "".join(assemble(ptx, major) for ptx in Path(folder).glob("*.ptx"))
    return [
        max(map(int, re.findall(found, report)))
        for found in (r"Used (\d+) reg", r"(\d+) bytes spill")
    ]


def main():
    jax.config.update("jax_platforms", "cpu")
    rows = []
    for card, major in CARDS.items():
        if major < cards.OLDEST_GPU:
            print(f"Not checked: the {card} needs JAX 0.11.2 or later, and so Python 3.12.")
            continue
        gpu = absent_gpu(card, major)
        for name in OPERATIONS:
            row = {"card": card, "kernel": name, "spilled bytes": 0}
            # A kernel's code depends on its width, and on the factors only through constants.
            for dim, factors in {dim: factors for factors, dim in SHAPES}.items():
                args = operations.inputs(name, 10_007, factors, dim, shared=True)
                orders = operations.jax_orders(operations.ours(name, implementation="pallas"), args)
                registers, spills = zip(*(usage(*order, gpu) for order in orders), strict=True)
                row[f"{factors}x{dim}"] = "/".join(map(str, registers))
                row["spilled bytes"] += sum(spills)
            rows.append(row)
    print("Registers for the value, the gradient and the gradient of gradient:")
    timing.table(rows)
    sys.exit(any(row["spilled bytes"] for row in rows))


if __name__ == "__main__":
    main()
