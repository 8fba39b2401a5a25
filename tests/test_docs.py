"""The docs' code blocks and the examples run as written."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

from camml_experiments import report

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_runs_and_links_resolve(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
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


def test_own_problem(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    before, after = printed_numbers("own_problem.py", [], monkeypatch, capsys)[-2:]
    assert after < before / 3
    report.main(["", "runs/own/caml", "runs/own/maml", "--tasks=0"])
    assert "from caml" in capsys.readouterr().out
    assert len((ROOT / "examples/own_problem.py").read_text().splitlines()) <= 40


def test_gap_toy(tmp_path, monkeypatch, capsys):
    numbers = printed_numbers("gap_toy.py", [tmp_path / "toy.png"], monkeypatch, capsys)
    np.testing.assert_allclose(numbers[2::3], [2.304, 13.382, 22.821], atol=2e-3)
