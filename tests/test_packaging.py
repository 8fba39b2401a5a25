"""Lists that are kept by hand agree with what they list."""

import configparser
from pathlib import Path

from camml_jax import problems, rl
from camml_jax.runs import options

ROOT = Path(__file__).parents[1]


def test_the_wheel_holds_every_package():
    (config := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    homes = [ROOT / folder for folder in config["options"]["package_dir"].split()[2::3]]
    found = {
        ".".join(init.parent.relative_to(home.parent).parts)
        for home in homes
        for init in home.rglob("__init__.py")
    }
    assert found == {*config["options"]["packages"].split()}


def test_the_help_names_every_family():
    assert rl.FAMILIES.keys() == {*options.declared(problems.Reinforcement)["env"].of}
