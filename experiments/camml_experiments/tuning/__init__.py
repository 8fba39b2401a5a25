"""Measures the kernels on this machine's GPU, for `implementation="auto"` to go by.

`command` is `camml-tune`. It has `pool` run each `trial` in a process of its own.
"""

import functools
import logging

_log = logging.getLogger(__name__)


@functools.cache
def suggest() -> None:
    """Says once that `camml-tune` exists, on a GPU that can run kernels and has not been tuned."""
    import jax

    from camml_kernels import cards, table

    device = jax.local_devices()[0]
    if not cards.is_nvidia(device) or cards.obstacle(device):
        return
    try:
        tuned = {(key.card, key.jax) for key in table.read(table.path())}
    except ValueError:
        return  # "auto" warns of the damage itself
    if (device.device_kind, jax.__version__) not in tuned:
        _log.info(
            "Run camml-tune once, for up to 3 minutes, to let training use the fused kernels that "
            "are faster on this %s with JAX %s.",
            device.device_kind,
            jax.__version__,
        )
