"""The built-in problems. Each is one file, on the same interface as a user's own problem."""

from camml_jax.problems.classify import Classify
from camml_jax.problems.complete import Complete
from camml_jax.problems.distances import Distances
from camml_jax.problems.graph import Graph
from camml_jax.problems.rl import Reinforcement
from camml_jax.problems.sinusoid import Sinusoid
from camml_jax.problems.table import Table

__all__ = ["Classify", "Complete", "Distances", "Graph", "Reinforcement", "Sinusoid", "Table"]
