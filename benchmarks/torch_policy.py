"""ProMP on navigation in PyTorch, batched over tasks and episodes, with geoopt's maps for CAML.

Its CAML has no generator or updater, and its first epoch reuses the adaptation that made the
rollouts. Both flatter it.
"""

import types

import torch

from benchmarks import torch_steps


def _policy(p, x):
    """Maps `[tasks, rows, 2]` to means and log deviations. Each task has its own parameters."""
    for i in range(sum(name.isdigit() for name in p)):
        x = torch.baddbmm(p[f"{i}.bias"], x, p[f"{i}"]).relu()
        if f"{i}.k" in p:
            x = 16 * torch_steps.rebase(x, *(p[f"{i}.{name}"][:, None] for name in "uvk"), 1 / 16)
    return x @ p["head"], p["log_std"]


def _log_prob(mean, log_std, actions):
    return -(0.5 * ((actions - mean) * (-log_std).exp()) ** 2 + log_std).sum(-1)


def _mean(values, weights):
    return (values * weights).sum(1, keepdim=True) / weights.sum(1, keepdim=True)


@torch.no_grad()
def _rollouts(p, goals, settings):
    position = torch.zeros(len(goals), settings.rollouts, 2)
    alive, history = torch.ones(position.shape[:2]), []
    for noise in torch.randn(settings.horizon, *position.shape) * p["log_std"].exp():
        mean, _ = _policy(p, position)
        action = mean + noise
        after = position + 0.1 * action.clamp(-1, 1)
        history.append((position, action, mean, after - goals, alive))
        position, alive = after, alive * (history[-1][3].abs().amax(-1) >= 0.01)
    seen, actions, means, errors, weights = (
        torch.stack(x, 1).flatten(1, 2) for x in zip(*history, strict=True)
    )
    time = torch.arange(settings.horizon)
    discounts = (settings.discount ** (time - time[:, None])).triu()
    rewards = (-errors.norm(dim=-1) * weights).unflatten(1, (settings.horizon, -1))
    returns = (discounts @ rewards).flatten(1)[..., None]
    clock = (time / settings.horizon).repeat_interleave(settings.rollouts)[:, None]
    rows = torch.cat([seen, seen**2, (clock ** torch.arange(4)).expand(len(goals), -1, -1)], -1)
    rows = rows * weights[..., None]
    fit = torch.linalg.solve(rows.mT @ rows + 1e-3 * torch.eye(8), rows.mT @ returns)
    advantages = (returns - rows @ fit)[..., 0]
    advantages = advantages - _mean(advantages, weights)
    advantages = advantages / (_mean(advantages**2, weights) + 1e-8).sqrt()
    return seen, actions, (means, p["log_std"].clone()), advantages, weights


def _surrogate(p, rollouts):
    """Returns the likelihood ratios, and the distribution that they are of."""
    seen, actions, behaviour, _, _ = rollouts
    now = _policy(p, seen)
    return (_log_prob(*now, actions) - _log_prob(*behaviour, actions)).exp(), now


def meta_step(plan):
    """Returns a function that takes one update like that of our learner with this plan."""
    settings = types.SimpleNamespace(**plan.settings)
    width, tasks = settings.width, settings.meta_batch
    params = {"head": 0.01 * torch.randn(width, 2), "log_std": torch.zeros(1, 2)}
    for i, before in enumerate([2] + [width] * (settings.depth - 1)):
        params[f"{i}"] = torch.randn(before, width) / before**0.5
        params[f"{i}.bias"] = torch.zeros(1, width)
        if settings.method == "caml":
            params |= torch_steps.geometry(i, settings.factors, width)
    optimizer = torch.optim.Adam([p.requires_grad_() for p in params.values()], 1e-4)

    def step():
        goals, before, after = torch.rand(tasks, 1, 2) - 0.5, None, None
        for _ in range(settings.epochs):
            start = {name: p.expand(tasks, *p.shape) for name, p in params.items()}
            before = before or _rollouts(start, goals, settings)
            ratio, (mean, log_std) = _surrogate(start, before)
            inner = -_mean(ratio * before[3], before[4]).sum()
            grads = torch.autograd.grad(inner, list(start.values()), create_graph=True)
            adapted = {name: start[name] - 0.01 * g for name, g in zip(start, grads, strict=True)}
            after = after or _rollouts(adapted, goals, settings)
            ratio, _ = _surrogate(adapted, after)
            gain = torch.minimum(ratio * after[3], ratio.clamp(0.7, 1.3) * after[3])
            loss = -_mean(gain, after[4])
            if settings.epochs > 1:
                old_mean, old_log_std = before[2]
                spread = ((2 * old_log_std).exp() + (old_mean - mean) ** 2) * (-2 * log_std).exp()
                drift = (log_std - old_log_std + 0.5 * (spread - 1)).sum(-1)
                loss = loss + 5e-4 * _mean(drift, before[4])
            optimizer.zero_grad()
            loss.mean().backward()
            optimizer.step()

    return step
