"""Few-shot regression and classification on a table that has a column of tasks."""

from camml_jax.tabular.prediction import Predictions, predict

__all__ = ["Predictions", "predict"]
