"""The docs' code blocks and the examples run as written."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_runs_and_links_resolve(page):
    text = page.read_text("utf-8")
    code = "\n".join(re.findall(r"^```python\n(.*?)^```", text, re.M | re.S))
    exec(compile(code, str(page), "exec"), {"__name__": "__main__"})
    for link in re.findall(r"\]\(([^)#:]+)[#)]", text):
        assert (page.parent / link).exists(), link


def printed_numbers(name, arguments, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    return [float(number) for number in re.findall(r"-?\d+\.\d+", capsys.readouterr().out)]


def test_own_model(monkeypatch, capsys):
    before, after = printed_numbers("own_model.py", [], monkeypatch, capsys)
    assert after < before / 10
    assert len((ROOT / "examples/own_model.py").read_text().splitlines()) <= 30


def test_gap_toy(tmp_path, monkeypatch, capsys):
    numbers = printed_numbers("gap_toy.py", [tmp_path / "toy.png"], monkeypatch, capsys)
    np.testing.assert_allclose(numbers[2::3], [2.304, 13.382, 22.821], atol=2e-3)


def test_a_tree_embeds_better_in_hyperbolic_space(tmp_path, monkeypatch, capsys):
    edges = "".join(f"n{i},n{(i - 1) // 3}\n" for i in range(1, 40))
    (tmp_path / "edges.csv").write_text(f"source,target\n{edges}")
    flags = [tmp_path / "edges.csv", "--signature=H2", "--steps=400", f"--picture={tmp_path}/e.png"]
    curved, *_, flat = printed_numbers("embed_graph.py", flags, monkeypatch, capsys)
    assert curved < 0.7 * flat
