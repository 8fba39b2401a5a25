"""The experiments of `camml-sinusoid` and `camml-complete`."""

from typing import Any

import jax

from camml_experiments import plots
from camml_experiments.evaluation import held_out_keys
from camml_experiments.experiment import Experiment
from camml_experiments.request import Request
from camml_jax import meta
from camml_jax.data import images
from camml_jax.runs import regression
from camml_jax.runs.methods import Recipe
from camml_jax.tasks import Episodes, PixelEpisodes, Sinusoids


def _examples(
    recipe: Recipe, params: meta.MetaParams, episodes: Episodes, count: int, steps: int
) -> Any:
    """Returns the first test tasks, and predictions for them before and after adapting."""

    def predict(task: meta.Task) -> tuple:
        path = recipe.learner.run(params, meta.fixed(task.support), steps)
        return task, *(
            recipe.model.apply(p, task.query.inputs)[0] for p in (path.start, path.params)
        )

    return jax.device_get(
        jax.jit(jax.vmap(predict))(episodes.sample(held_out_keys("test", 0, count)))
    )


def sinusoids(request: Request) -> Experiment:
    settings = request.settings
    test = Sinusoids(settings.shots, 100, grid=True)

    def draw(recipe: Recipe, params: meta.MetaParams) -> None:
        examples = _examples(recipe, params, test, 6, settings.eval_steps)
        plots.sinusoid_fits(request.workdir / "fits.png", *examples)

    episodes = {"train": Sinusoids(settings.shots, settings.queries), "val": test, "test": test}
    return Experiment(episodes, (1, 1), regression.build, draw=draw)


def completion(request: Request) -> Experiment:
    settings, side = request.settings, request.settings.image_size
    if settings.shots > side**2:
        raise ValueError(f"--shots={settings.shots} is more than the {side**2} pixels of an image")
    episodes = {
        split: PixelEpisodes.of(
            found,
            len(found),
            side,
            settings.shots,
            settings.queries if split == "train" else side**2,
            settings.ordered,
        )
        for split, found in images.load_pictures(settings.data, side).items()
    }

    def draw(recipe: Recipe, params: meta.MetaParams) -> None:
        tasks, _, after = _examples(recipe, params, episodes["test"], 8, settings.eval_steps)
        plots.completions(request.workdir / "completions.png", tasks, after, side)

    return Experiment(episodes, (2, 3), regression.build, draw=draw)
