"""Spaces of constant curvature `k` and their products, in the stereographic model.

`k < 0` is the Poincaré ball, `k > 0` a sphere, and everything is smooth through `k = 0`, where
distance is `2|x - y|`. Points are `[..., dim]` and `k` broadcasts against the leading axes, so a
product of equal factors is `[..., factors, dim]` with `k[factors]`.

In the formulas, `|x|` and `⟨x, y⟩` are Euclidean, `λx = 2 / (1 + k|x|²)`, and `⊕` is `mobius_add`.
`tan_k(r)` is `tan(√k r) / √k`, which becomes `r` at `k = 0` and `tanh(√-k r) / √-k` below it.
`sin_k`, `artan_k` and `arsin_k` follow the same pattern.
"""

from camml_jax.geometry import hyperboloid
from camml_jax.geometry.chart import inv_sproj, is_on_manifold, project, retr, sproj
from camml_jax.geometry.linear import dist2plane, hyperplane_logits, mobius_fn_apply, mobius_matvec
from camml_jax.geometry.maps import (
    change_curvature,
    expmap,
    expmap0,
    geodesic,
    geodesic_unit,
    logmap,
    logmap0,
    parallel_transport,
    parallel_transport0,
    parallel_transport0back,
    rebase,
)
from camml_jax.geometry.means import frechet_mean, segment_midpoint, weighted_midpoint
from camml_jax.geometry.metric import (
    dist,
    dist0,
    dist2,
    dist2_0,
    egrad2rgrad,
    inner,
    lambda_x,
    norm,
    pairwise_dist,
    pairwise_dist2,
)
from camml_jax.geometry.mobius import antipode, gyration, mobius_add, mobius_scalar_mul, mobius_sub
from camml_jax.geometry.neighbours import Neighbours, nearest_neighbours
from camml_jax.geometry.product import Product
from camml_jax.geometry.wrapped_normal import wrapped_normal_log_prob, wrapped_normal_sample

__all__ = [
    "Neighbours",
    "Product",
    "antipode",
    "change_curvature",
    "dist",
    "dist0",
    "dist2",
    "dist2_0",
    "dist2plane",
    "egrad2rgrad",
    "expmap",
    "expmap0",
    "frechet_mean",
    "geodesic",
    "geodesic_unit",
    "gyration",
    "hyperboloid",
    "hyperplane_logits",
    "inner",
    "inv_sproj",
    "is_on_manifold",
    "lambda_x",
    "logmap",
    "logmap0",
    "mobius_add",
    "mobius_fn_apply",
    "mobius_matvec",
    "mobius_scalar_mul",
    "mobius_sub",
    "nearest_neighbours",
    "norm",
    "pairwise_dist",
    "pairwise_dist2",
    "parallel_transport",
    "parallel_transport0",
    "parallel_transport0back",
    "project",
    "rebase",
    "retr",
    "segment_midpoint",
    "sproj",
    "weighted_midpoint",
    "wrapped_normal_log_prob",
    "wrapped_normal_sample",
]
