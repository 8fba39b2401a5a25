"""Tables as users bring them, from reading to prediction."""

import csv
import dataclasses
import io
import json

import jax
import numpy as np
import pyarrow as pa
import pytest
from pyarrow import csv as arrow_csv
from pyarrow import parquet

import camml_jax
from camml_experiments import binaries, predict, predict_table
from camml_jax import Method, Plan, Schedule, tabular
from camml_jax.problems.table import Table
from camml_jax.tabular import reading
from camml_jax.tabular.columns import Encoding
from camml_jax.tasks import Examples

COLOURS = {"red": 0.0, "=1+1": 30.0, "blue": -30.0}


def shops(count=40, seed=0):
    """Each shop has a level of its own, and all share a bend that no linear model can follow."""
    rng = np.random.default_rng(seed)
    shop = np.repeat(np.arange(count), rng.integers(2, 40, count))
    x, colour = rng.uniform(-2, 2, len(shop)).round(3), rng.choice([*COLOURS], len(shop))
    sales = 1000 + rng.normal(0, 50, count)[shop] + 40 * abs(x) + [*map(COLOURS.get, colour)]
    return {
        "shop": np.char.add(f"shop {seed}-", shop.astype(str)),
        "x": x,
        "colour": colour,
        "spare": np.where(rng.random(len(shop)) < 0.2, np.nan, rng.normal(size=len(shop))),
        "sales": rng.normal(sales, 2).round(2),
    }


def rows(columns, chosen):
    return {name: values[chosen] for name, values in columns.items()}


def saved(path, columns):
    write = parquet.write_table if path.suffix == ".parquet" else arrow_csv.write_csv
    write(pa.table(columns), path)
    return str(path)


def problem(path, columns, **settings):
    named = {"task_column": "shop", "target_column": "sales"} | settings
    return Table(data=saved(path, columns), **named)


@pytest.fixture
def unvalidated(monkeypatch):
    """Saves compiling, where the linear models do not matter."""
    monkeypatch.setattr(reading, "_best", lambda candidates, episodes: candidates[0])


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    flags = "--task_column=shop --target_column=sales --method=maml --steps=200 --width=16"
    data = saved(folder / "shops.csv", shops())
    more = "--outer_rate=0.02", "--val_tasks=40", "--depth=1"
    binaries.main("table", *flags.split(), *more, f"--data={data}", f"--workdir={folder / 'run'}")
    return folder / "run"


@pytest.fixture(scope="module")
def run(workdir):
    return camml_jax.load(workdir)


def test_training_beats_the_linear_models_in_the_targets_units(workdir):
    results = json.loads((workdir / "results.json").read_text())
    mixed, pooled = results["baselines"]
    assert results["baseline"] == mixed and mixed["name"] == "mixed linear model"
    bend = 40**2 / 3  # the variance of 40|x|
    assert bend * 0.8 < mixed["mean"] < bend * 1.8 < pooled["mean"]
    assert results["metric"] == "mse" and results["mean"] < bend / 5
    assert [len(results["classes"][split]) for split in ("train", "val", "test")] == [24, 8, 8]
    assert len(results["scores"]) <= 8


def test_many_new_tasks_are_predicted_each_from_its_own_rows(run):
    new = shops(3, seed=1)
    given = np.arange(len(new["x"])) % 3 == 0
    support, query = rows(new, given), rows(new, np.flatnonzero(~given)[::-1])
    truth = query.pop("sales")
    assert np.mean((tabular.predict(run, support, query).values - truth) ** 2) < 100
    with pytest.raises(ValueError, match="no row with a target"):
        tabular.predict(run, support, query | {"shop": ["elsewhere"] * len(truth)})
    del query["shop"]
    with pytest.raises(ValueError, match="which of several tasks"):
        tabular.predict(run, support, query)
    del query["x"]
    with pytest.raises(ValueError, match="query table has no column x"):
        tabular.predict(run, support, query)


def test_the_command_keeps_cells_as_text_and_takes_an_unseen_category(workdir, tmp_path, capsys):
    (support := tmp_path / "support.csv").write_text("x,colour,spare,sales\n1,red,,1100\n0,red,,\n")
    (query := tmp_path / "query.csv").write_text(
        "@note,spare,colour,x\n-2+3,,Red,-1\na,,=1+1,1\nb,,mauve,1\n"
    )
    predict_table.write(workdir, support, query, predict.as_text)
    header, *printed = csv.reader(io.StringIO(capsys.readouterr().out))
    assert header == ["'@note", "spare", "colour", "x", "prediction"]
    assert [row[:4] for row in printed[:2]] == [["'-2+3", "", "Red", "-1"], ["a", "", "'=1+1", "1"]]
    np.testing.assert_allclose([float(row[4]) for row in printed], [1100, 1130, 1100], atol=12)


def test_an_untrained_classifier_is_the_mixed_model(tmp_path, unvalidated):
    columns = shops(150)
    columns["sales"] = np.array(["None", "some", "many"])[
        np.digitize(columns["sales"], [1e3, 1070])
    ]
    table = problem(tmp_path / "shops.parquet", columns, width=8, depth=1)
    schedule = Schedule(steps=0, val_tasks=2, meta_batch=1)
    run = camml_jax.fit(table, "maml", schedule, workdir=tmp_path / "run")
    mixed, pooled = run.results["baselines"]
    assert run.results["metric"] == "accuracy"
    assert run.results["mean"] == pytest.approx(mixed["mean"])
    assert mixed["mean"] > pooled["mean"] + 0.1

    query = {"x": [1.0], "colour": ["red"], "spare": [0.0]}
    support = {name: values * 5 for name, values in query.items()}
    values, probabilities, classes = tabular.predict(run, support | {"sales": ["None"] * 5}, query)
    assert values[0] == "None" == classes[probabilities.argmax()]
    with pytest.raises(ValueError, match="row 1: the run knows no class 'all'"):
        tabular.predict(run, support | {"sales": ["all"] * 5}, query)


@pytest.mark.parametrize("name", ["caml_gap_per_step", "fixed_anil", "control_meta_curvature"])
def test_other_methods_compose(run, name):
    plan = Plan.of(run.plan.problem, Method(name), Schedule())
    recipe = plan.problem.recipe(plan, run.shape)
    state = jax.eval_shape(recipe.init, jax.random.key(0))
    support = Examples(np.ones((3, 7), np.float32), np.ones((3, 1), np.float32))
    adapted = jax.eval_shape(recipe.learner.adapt, state.params, support)
    assert "geometry" in adapted


def test_held_out_tasks_and_the_files_order_shape_nothing(tmp_path, unvalidated):
    columns = shops()
    data = problem(tmp_path / "a.csv", columns).read()
    held_out = np.isin(columns["shop"], [*data.classes["val"], *data.classes["test"]])
    moved = {name: np.where(held_out, 1e4, 0) + columns[name] for name in ("x", "sales")}
    moved["colour"] = np.where(held_out, "mauve", columns["colour"])
    other = problem(tmp_path / "b.parquet", rows(columns | moved, slice(None, None, -1)))
    assert other.read().shape == data.shape


def test_a_later_test_takes_only_tasks_that_the_run_has_not_seen(tmp_path, run):
    table, old, new = run.plan.problem, shops(), shops(3, seed=1)
    both = saved(tmp_path / "b.csv", {name: np.r_[old[name], new[name]] for name in old})
    data = dataclasses.replace(table, data=both).read_test(table, run.shape)
    assert {*data.classes["test"]} == {*run.results["classes"]["test"], *new["shop"]}


def test_ids_constants_and_leaks_are_left_out(tmp_path, unvalidated):
    columns = shops()
    count, shop = len(columns["x"]), np.unique(columns["shop"], return_inverse=True)[1]
    extra = {
        "row": np.argsort(np.argsort(columns["sales"] + 30 * columns["x"])),
        "receipt": [f"r{row}" for row in range(count)],
        "owner": np.char.add("owner of ", columns["shop"]),
        "constant": np.ones(count),
        "log sales": np.log(columns["sales"]),
        "region": shop % 3,
        "area": shop**2,
    }
    settings = {"ignore_columns": "Spare", "category_columns": ["region"]}
    shape = problem(tmp_path / "a.csv", columns | extra, **settings).read().shape
    widths = {column.name: column.width for column in Encoding.restored(shape["columns"]).inputs}
    assert widths == {"x": 1, "colour": 3, "region": 3, "area": 1}

    labels = {"sales": np.int32(columns["x"] > 1), "said": np.where(columns["x"] > 1, "y", "n")}
    table = problem(tmp_path / "b.csv", columns | labels)
    assert "said" not in str(table.read().shape["columns"]) and table.metric.name == "accuracy"


def test_negatives_in_brackets_do_not_turn_numbers_into_categories(tmp_path):
    columns = shops()
    columns["x"] = [f"({-x:.0f})" if x < 0 else f"{x:.0f}" for x in columns["x"]]
    with pytest.raises(ValueError, match="in the column x is not a number"):
        problem(tmp_path / "a.csv", columns).read()


def test_a_small_gain_on_few_validation_tasks_does_not_replace_the_mixed_model(run):
    metric = run.plan.problem.metric
    assert metric.beats(90, 100) and not metric.beats(99, 100)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"shots": 50}, r"51 rows or more, .* lower --shots to \d+"),
        ({"task_column": "colour"}, "names 3 tasks"),
        ({"task_column": ""}, "--task_column is required"),
        ({"ignore_columns": "size"}, "no column size"),
        ({"ignore_columns": "sales"}, "one role"),
        ({"ignore_columns": "x, colour, spare"}, "no column left"),
        ({"target_type": "class"}, "needs 2 to 100 classes"),
        ({"target_column": "colour", "target_type": "number"}, "line 2: .* is not a number"),
    ],
)
def test_faults_name_their_cause(tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        problem(tmp_path / "a.csv", shops(), **settings).read()
