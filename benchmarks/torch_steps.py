"""Second-order meta-steps in plain PyTorch, with geoopt's maps between layers for CAML.

Its CAML has no generator, updater or attention, which flatters it.
"""

import types
from functools import partial

import torch
import torch.nn.functional as F
from geoopt.manifolds.stereographic import math as stereo
from torch.fx.experimental.proxy_tensor import make_fx


def _norm(p, name, x):
    return F.batch_norm(x, None, None, p[f"{name}.scale"], p[f"{name}.bias"], training=True)


def _conv(p, name, x):
    return _norm(p, name, F.conv2d(x, p[name], padding=p[name].shape[-1] // 2))


def _dense_layer(p, i, x):
    return F.linear(x, p[f"{i}"], p[f"{i}.bias"]).relu()


def _conv_block(p, i, x):
    return F.max_pool2d(_conv(p, f"{i}.0", x).relu(), 2)


def _residual_block(p, i, x):
    y = F.leaky_relu(_conv(p, f"{i}.1", F.leaky_relu(_conv(p, f"{i}.0", x), 0.1)), 0.1)
    return F.leaky_relu(F.max_pool2d(_conv(p, f"{i}.2", y) + _conv(p, f"{i}.3", x), 2), 0.1)


def rebase(x, u, v, k, unit):
    point = stereo.expmap(v, x.unflatten(-1, v.shape[-2:]) * unit, k=k)
    return stereo.logmap(u, point, k=k).flatten(-2)


def geometry(i, factors, width):
    u, v = torch.randn(2, factors, width // factors) * 0.05
    return {f"{i}.u": u, f"{i}.v": v, f"{i}.k": torch.linspace(-0.5, 0.5, factors)[:, None]}


def _parameters(network, widths, inputs, factors):
    p = {}
    for i, (before, width) in enumerate(zip([inputs, *widths], widths, strict=False)):
        if network == "mlp":
            p |= {f"{i}": torch.randn(width, before) * 0.05, f"{i}.bias": torch.zeros(width)}
        shapes = {
            "conv4": [(before, 3)],
            "resnet12": [(before, 3), (width, 3), (width, 3), (before, 1)],
        }
        for j, (fan_in, size) in enumerate(shapes.get(network, [])):
            p[f"{i}.{j}"] = torch.randn(width, fan_in, size, size) * 0.05
            p |= {f"{i}.{j}.scale": torch.ones(width), f"{i}.{j}.bias": torch.zeros(width)}
        p |= geometry(i, factors, width) if factors else {}
    return p


def _compiled(function, *args, backend):
    """Records the function first, since the compiler cannot follow geoopt's branches on values."""
    graph = make_fx(function, _error_on_data_dependent_ops=False)(*args)
    # Autograd detaches what it saves, and a recording of that would lose second derivatives.
    for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.detach.default):
        node.replace_all_uses_with(node.args[0])
    graph.graph.eliminate_dead_code()
    graph.recompile()
    return torch.compile(graph, dynamic=False, fullgraph=True, backend=backend)


def meta_step(plan, shape, device="cpu", backend=None):
    """Returns a function that takes one step like that of our learner with this plan.

    With a `backend` of `torch.compile`, the inner step and the query loss are compiled. That has no
    second derivatives, so the inner gradient is made part of the compiled function's forward pass.
    """
    settings = types.SimpleNamespace(**plan.settings)
    network, curved = settings.backbone, settings.method == "caml"
    if network == "mlp":
        layer, widths, outputs, ways = _dense_layer, [settings.width] * settings.depth, shape[1], 1
    else:
        layer = _conv_block if network == "conv4" else _residual_block
        widths = [
            settings.width * n // 2 for n in ((2,) * 4 if network == "conv4" else (2, 5, 10, 20))
        ]
        outputs = ways = settings.ways
    params = _parameters(
        network, widths, shape[0 if network == "mlp" else 2], settings.factors * curved
    )
    params["head"] = 0.05 * torch.randn(
        outputs, widths[-1] * ((shape[0] // 16) ** 2 if network == "conv4" else 1)
    )
    params = {name: p.to(device).clone().requires_grad_() for name, p in params.items()}
    optimizer = torch.optim.Adam(params.values())

    def batch(n):
        if network == "mlp":
            return torch.randn(n, shape[0], device=device), torch.randn(n, outputs, device=device)
        return torch.randn(n, shape[2], *shape[:2], device=device), torch.arange(
            n, device=device
        ) % ways

    def loss(p, x, y):
        for i in range(len(widths)):
            x = layer(p, i, x)
            if curved:
                space = (p[f"{i}.{name}"] for name in "uvk")
                x = rebase(x.movedim(1, -1), *space, 1 / 4).movedim(-1, 1)
        x = x.mean((2, 3)) if network == "resnet12" else x.flatten(1)
        return (F.mse_loss if network == "mlp" else F.cross_entropy)(F.linear(x, p["head"]), y)

    tasks = [
        (batch(ways * settings.shots), batch(ways * settings.queries))
        for _ in range(settings.meta_batch)
    ]

    def descend(p, x, y):
        grads = torch.autograd.grad(loss(p, x, y), list(p.values()), create_graph=True)
        return {name: p[name] - 0.01 * grad for name, grad in zip(p, grads, strict=True)}

    inner, outer = descend, loss
    if backend:
        compiled = partial(_compiled, backend=backend)
        inner, outer = compiled(descend, params, *tasks[0][0]), compiled(loss, params, *tasks[0][1])

    def step():
        optimizer.zero_grad()
        for support, query in tasks:
            p = params
            for _ in range(settings.inner_steps):
                p = inner(p, *support)
            outer(p, *query).backward()
        optimizer.step()
        return [p.grad for p in params.values()]

    return step
