"""Few-shot prediction of a table's column: the problem of `camml-table`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from etils import epy

from camml_jax.problems.common import BUILT_IN, WithBackbone, data_option
from camml_jax.runs.method import Method
from camml_jax.runs.options import option
from camml_jax.runs.plan import Plan
from camml_jax.runs.problem import MSE, Data

with epy.lazy_imports():  # so that `--help` and bad flags are answered at once
    from camml_jax.runs import recipes
    from camml_jax.tabular import network, reading


@dataclasses.dataclass(frozen=True, kw_only=True)
class Table(WithBackbone):
    """Predicts a column of a table for a new task, from a few of that task's rows.

    The learner starts as the mixed linear model, and training is kept only if it does better on
    validation tasks. The metric is the squared error in the target's units, or for classes the
    accuracy. `tabular.predict` applies a run to new rows.

    Attributes:
        backbone: `mlp`, or a function that returns a Flax module, as `nn.OwnBackbone` takes.
        data: A CSV or Parquet file with a header.
        task_column: The column that says which task a row belongs to.
        target_column: The column to predict.
        target_type: `number`, `class`, or `auto`, for which text or only two values are classes.
        ignore_columns: Columns that the model must not read, as a list or joined by commas.
        category_columns: Columns whose numbers only name categories, in the same form.
        split_seed: Seeds the split of the tasks into train, val and test.
        shots: Support rows.
        queries: The most query rows in training. Tests use all other rows, up to 500.
        width: The width of the hidden layers.
        depth: Their number.
    """

    kind, metric = "table", MSE

    data: str = data_option("A CSV or Parquet file with a header.")
    task_column: str = option("", "The column that says which task a row belongs to.")
    target_column: str = option("", "The column to predict.")
    target_type: str = option(
        "auto",
        "What the target is. With auto, text or only two values are classes.",
        of=("auto", "number", "class"),
    )
    ignore_columns: str | Sequence[str] = option("", "Columns not to read, joined by commas.")
    category_columns: str | Sequence[str] = option(
        "", "Columns whose numbers only name categories, joined by commas."
    )
    split_seed: int = option(0, "Seeds the split of the tasks.")
    shots: int = option(5, "Support rows.", 1, 10_000, may_change="in a test")
    queries: int = option(32, "Most query rows in training. Tests use up to 500.", 1, 10_000)
    width: int = option(64, "Width of the hidden layers.", 1, 8192, needs=BUILT_IN)
    depth: int = option(2, "Hidden layers.", 1, 64, needs=BUILT_IN)

    @property
    def ignored(self) -> list[str]:
        """The names in `ignore_columns`."""
        return _listed(self.ignore_columns)

    @property
    def categorical(self) -> list[str]:
        """The names in `category_columns`."""
        return _listed(self.category_columns)

    def defaults(self, method: Method) -> dict[str, Any]:
        return {
            "steps": 3000,
            "meta_batch": 8,
            "inner_steps": 1,
            "eval_inner_steps": 1,
            "inner_rate": 0.03,
            "inner_clip": 10.0,
            "outer_rate": 3e-3,
            "weight_decay": 0.1,
            "multi_step_loss": False,
            "validate_start": True,
            "eval_every": 100,
            "val_tasks": 500,
            "eval_tasks": 5000,
            "feature_scale": 0.17,
            "gap_layers": self.gap_layers("dense_.*kernel$"),
        }

    def read(self) -> Data:
        for name in "data", "task_column", "target_column":
            if not getattr(self, name):
                raise ValueError(f"--{name} is required")
        data = reading.read(self)
        self._adopt(data.shape)
        return data

    def read_test(self, trained_on: Table, shape: Any) -> Data:
        return reading.read_test(self, shape)

    def target_shape(self, shape: Any) -> tuple[int | None, ...]:
        return reading.Fitted.restored(shape).mixed.weights.shape[1:]

    def recipe(self, plan: Plan, shape: Any) -> recipes.Recipe:
        fitted, backbone = self._adopt(shape), self.mlp(plan.method, self.width, self.depth)
        return network.recipe(plan, backbone, fitted.mixed, fitted.scale)

    def _adopt(self, shape: Any) -> reading.Fitted:
        """Takes the metric from the data, which alone can tell whether the target is a class."""
        fitted = reading.Fitted.restored(shape)
        object.__setattr__(self, "metric", fitted.metric)
        return fitted


def _listed(names: str | Sequence[str]) -> list[str]:
    parts = names.split(",") if isinstance(names, str) else names
    return [name.strip() for name in parts if name.strip()]
