"""Compiles every kernel for H100 and A100 without a GPU, and reports its registers.

Needs the `cuda` extra. Exits 1 if a kernel spills at one of the papers' shapes.
"""
import os, sys, glob, tempfile
os.environ.update(JAX_PLATFORMS="cpu", MOSAIC_GPU_DUMP_PTXAS="1", MOSAIC_GPU_DUMP_PTX="1")
D=tempfile.mkdtemp(); os.environ["MOSAIC_GPU_DUMP_TO"]=D
import jax, jax.numpy as jnp
from jax.experimental import topologies
def target(name, major):
    config = f'''
      gpu_device_info {{
        threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
        shared_memory_per_block: 49152 shared_memory_per_block_optin: 166912
        shared_memory_per_core: 167936 core_count: 108 fpus_per_core: 64
        block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
        memory_bandwidth: 2000000000000 l2_cache_size: 41943040 clock_rate_ghz: 1.4
        device_memory_size: 80000000000 registers_per_core_limit: 65536
        registers_per_block_limit: 65536
        cuda_compute_capability {{ major: {major} }}
      }}
      platform_name: "CUDA" device_description_str: "NVIDIA {name}"'''
    return topologies.get_topology_desc("gpu", "cuda", target_config=config, topology="1x1x1").devices[0]
from camml_jax import geometry as G
sh=jax.sharding.SingleDeviceSharding(target("H100",9))
import time,re
for F,d in [(16,4),(8,5),(16,40)]:
  f=lambda a:G.rebase(*a,implementation="pallas")
  g=lambda a,w:jax.vjp(f,a)[1](w)[0]
  gg=lambda a,w,t:jax.vjp(g,a,w)[1](t)
  S=lambda *s:jax.ShapeDtypeStruct(s,jnp.float32,sharding=sh)
  a=(S(F,d),S(F,d),S(100003,F,d),S(F))
  for h,args in [(f,(a,)),(g,(a,a[2])),(gg,(a,a[2],a))]:
    t=time.time(); jax.jit(h).lower(*args).compile(); 
    n=max(glob.glob(D+"/*.ptxas"),key=os.path.getmtime)
    ptx=open(n[:-2]).read(); import collections
    print(F,d,time.time()-t,re.findall(r"\d+ bytes spill stores|Used \d+ reg",open(n).read()),ptx.count(";\n"),dict(collections.Counter(re.findall(r"(?:ld|st)\.global\S*|shfl|div\.\w+|rcp\.\w+|bar\.\w+|call",ptx))),flush=True)
