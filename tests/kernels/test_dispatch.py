"""When a kernel runs: the table of measurements, and the devices that refuse one."""

import dataclasses
import functools
import json
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

import camml_kernels
from camml_jax import geometry
from camml_jax.problems import Classify
from camml_jax.tasks import ClassSampler, ImageEpisodes
from camml_kernels import cards, table
from tests import plans
from tests.kernels.lowering import lower, lowered, mesh_of

H100 = "NVIDIA H100 80GB HBM3"
FORCED = functools.partial(geometry.expmap0, implementation="pallas")


def entry(operation="expmap0", width=4, card=H100, version=jax.__version__):
    return table.Key(card, version, f"camml_jax.{operation}", "float32", width)


def runs(f, *shapes, dtype="float32", kind=H100, **axes):
    args = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    return camml_kernels.implementation_of(lower(lambda *a: f(*a), *args, kind=kind, **axes))


def test_auto_goes_by_the_nearest_measured_size_below(table_file):
    table_file.write_text(table.dumps({entry(): {2**14: 1.05, 2**16: 2.0, 2**18: 0.5, 2**20: 3.0}}))
    expected = {2**13: "xla", 2**14: "xla", 2**16 - 4: "xla", 2**16: "pallas", 2**17: "pallas"}
    expected |= {2**19: "xla", 2**28: "pallas", 2**31: "xla"}
    assert {n: runs(geometry.expmap0, (n // 4, 4), ()) for n in expected} == expected
    assert runs(jax.vmap(geometry.expmap0), (64, 256, 4), (64,)) == "pallas"


def test_a_measurement_holds_for_nothing_else(table_file):
    keys = entry(), entry("dist"), entry(width=5, version="0.1.0"), entry(card="Tesla T4")
    table_file.write_text(table.dumps({key: {2**14: 2.0} for key in keys}))
    rows = 2**14, 4

    def expmap0(v):
        return 2 * v

    def namesake(v):
        return camml_kernels.map_rows(camml_kernels.trace(expmap0, [(4,)], "float32"), v)

    slope = jax.grad(lambda v, k: geometry.expmap0(v, k).astype("float32").sum(), 1)
    assert runs(slope, rows, ()) == runs(geometry.dist, rows, rows, ()) == "pallas"
    others = {
        "card": runs(geometry.expmap0, rows, (), kind="NVIDIA H200"),
        "old card": runs(geometry.expmap0, rows, (), kind="Tesla T4"),
        "version": runs(geometry.expmap0, (2**14, 5), ()),
        "width": runs(geometry.expmap0, (2**14, 8), ()),
        "operation": runs(geometry.logmap0, rows, ()),
        "package": runs(namesake, rows),
        "dtype": runs(lambda v: slope(v, 1.0), rows, dtype="bfloat16"),
        "all pairs": runs(geometry.dist, (512, 1, 4), (512, 4), ()),
    }
    assert others == dict.fromkeys(others, "xla")


def test_the_shipped_entries_yield_to_the_users(table_file):
    rebase, expmap0 = entry("rebase", 5, version="0.11.2"), entry(version="0.11.2")
    table_file.write_text(table.dumps({expmap0: {}}))
    assert table.favours_kernel(rebase, 2**26)
    assert expmap0 in table.read(table._SHIPPED)
    assert not table.favours_kernel(expmap0, 2**26)
    # Neither has been found right and faster on a GPU.
    assert not table.favours_kernel(rebase, 2**25)
    assert not table.favours_kernel(rebase._replace(width=4), 2**26)


GOOD = table.dumps({entry(): {2**14: 2.0}})
DAMAGED = {
    "empty": "",
    "cut short": GOOD[:-20],
    "a list": "[]",
    "someone else's": '{"theme": "dark"}',
    "newer": json.dumps(json.loads(GOOD) | {"format": 2}),
    "a word for a number": GOOD.replace("2.0\n", '"fast"\n'),
    "a list for a width": GOOD.replace('"width": 4', '"width": [4]'),
}


@pytest.mark.parametrize("damage", DAMAGED)
def test_a_damaged_table_means_xla_and_one_warning(damage, table_file):
    table_file.write_text(DAMAGED[damage])
    with pytest.warns(UserWarning, match=r"kernels.json is not a table .* run camml-tune") as seen:
        assert not table.favours_kernel(entry(), 2**20)
        assert not table.favours_kernel(entry(version="0.11.2"), 2**26)
    assert len(seen) == 1


@pytest.mark.parametrize("devices", [1, 2])
def test_a_default_conv4_caml_step_lowers_to_kernels(devices, table_file):
    table_file.write_text(table.dumps({entry("rebase", 4): {2**14: 2.0}}))
    plan, axes = plans.plan(Classify), {"tasks": devices} if devices > 1 else {}
    recipe = plan.problem.recipe(plan, (84, 84, 3))
    learner = dataclasses.replace(
        recipe.learner, mesh=mesh_of(H100, **axes) if axes else None, chunk=None
    )
    sizes = {name: plan.settings[name] for name in ("ways", "shots", "queries")}
    sampler = ClassSampler.create(np.arange(100) % 5, range(5), "train", **sizes)
    episodes = ImageEpisodes.of(np.zeros((100, 84, 84, 3), np.uint8), sampler)
    keys = jax.random.split(jax.random.key(0), plan.schedule.meta_batch)
    tasks = jax.eval_shape(jax.vmap(episodes.draw), episodes.stage(keys))
    state = jax.eval_shape(recipe.init, keys[0])
    text = lowered(learner.meta_step, state, tasks, kind=H100, **axes)
    assert text.count("custom_call @mosaic_gpu") >= 12  # four layers, to second order
    assert ("manual_computation" in text) == (devices > 1)


def test_auto_leaves_a_call_that_xla_will_divide(table_file):
    table_file.write_text(table.dumps({entry(): {2**14: 2.0}}))
    axes, rows = {"a": 2, "b": 2}, PartitionSpec("a")

    def mapped(*manual):
        how = {"in_specs": rows, "out_specs": rows, "axis_names": {*manual}, "check_vma": False}
        return jax.shard_map(lambda v: geometry.expmap0(v, 1.0), mesh=mesh_of(H100, **axes), **how)

    assert runs(mapped("a", "b"), (2**16, 4), **axes) == "pallas"
    assert runs(mapped("a"), (2**16, 4), **axes) == "xla"


def test_an_interpreted_kernel_is_not_reported_as_one():
    f = jax.jit(functools.partial(geometry.expmap0, implementation="interpret"))
    assert camml_kernels.implementation_of(f.lower(jnp.ones(4), 1.0).compile()) == "xla"


def test_forcing_a_kernel_where_it_cannot_run(float64):
    with pytest.raises(ValueError, match="needs an NVIDIA GPU or a TPU"):
        jax.jit(FORCED).trace(np.ones(4, "float32"), 1.0).lower(lowering_platforms=("cpu",))
    with pytest.raises(ValueError, match="not float64"):
        lowered(FORCED, np.ones(4), 1.0)


@pytest.mark.parametrize("capability", ["7.5", "8.0"])
def test_a_card_too_old_for_this_jax_is_refused(capability, monkeypatch):
    monkeypatch.setattr(cards, "OLDEST_GPU", 9.0)
    monkeypatch.setattr(jax.sharding.AbstractDevice, "compute_capability", capability, False)
    with pytest.raises(ValueError, match=f"needs compute capability .* has {capability}"):
        lowered(FORCED, np.ones(4, "float32"), 1.0, kind=f"card {capability}")


@pytest.mark.parametrize(
    ("kind", "capability", "accepted"),
    [
        ("Tesla T4", "7.5", False),
        ("NVIDIA A100-SXM4-40GB", "8.0", False),  # Mosaic would build it an H100's kernel
        ("NVIDIA GeForce RTX 5090", "12.0", True),
        ("NVIDIA L4", None, False),
        ("NVIDIA GH200 480GB", None, True),
    ],
)
def test_the_guard_holds_inside_shard_map(kind, capability, accepted, monkeypatch):
    if capability:
        present = types.SimpleNamespace(device_kind=kind, compute_capability=capability)
        monkeypatch.setattr(jax, "local_devices", lambda: [present])
    rows = PartitionSpec("rows")
    how = {"mesh": mesh_of(kind, rows=2), "in_specs": rows, "out_specs": rows, "check_vma": False}
    mapped = jax.shard_map(lambda v: FORCED(v, 1.0), **how)
    if accepted:
        assert runs(mapped, (256, 4), kind=kind, rows=2) == "pallas"
    else:
        with pytest.raises(ValueError, match=f"needs compute capability 9.0, and the {kind} has"):
            runs(mapped, (256, 4), kind=kind, rows=2)
