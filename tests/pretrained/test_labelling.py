import csv
import html
import io
import re
import shutil

import numpy as np
import pytest
from PIL import Image

from camml_experiments import contact_sheet, predict
from camml_jax import pretrained
from camml_jax.pretrained import NearestMean, labelling
from tests.samples import picture, save, tiny_model

NAMES = ["<script>x", "=SUM(A1)", 'é, "quoted"']


def clusters(rng, *sizes, noise=2.4):
    """Features and labels around the same centres, for each list of class sizes."""
    centres = rng.normal(size=(len(sizes[0]), 256))
    for counts in sizes:
        labels = np.repeat(np.arange(len(counts)), counts)
        yield np.float32(centres[labels] + noise * rng.normal(size=(len(labels), 256))), labels


def test_leave_one_out_equals_fitting_without_each_example():
    ((features, labels),) = clusters(np.random.default_rng(0), [1, 2, 4, 9], noise=3)
    expected = []
    for i in range(1, len(labels)):
        rest = NearestMean.fit(np.delete(features, i, 0), np.delete(labels, i))
        expected.append(rest.probabilities(features[[i]]).argmax() == labels[i])
    assert NearestMean.fit(features, labels).held_out.tolist() == expected
    assert 0 < sum(expected) < len(expected)


@pytest.mark.parametrize("noise", [3, 5])
def test_examples_calibrate_the_probabilities(noise):
    support, (queries, truth) = clusters(
        np.random.default_rng(0), [30] * 10, [200] * 10, noise=noise
    )
    found = NearestMean.fit(*support).probabilities(queries)
    assert abs(found.max(1).mean() - (found.argmax(1) == truth).mean()) < 0.04


@pytest.mark.parametrize("counts", [[15] * 5, [50, 5, 5, 5, 5], [40, 0, 0, 0, 0]])
def test_queries_help_each_other_however_uneven(counts):
    rng, gains = np.random.default_rng(0), []
    for _ in range(30):
        support, (queries, truth) = clusters(rng, [1] * 5, counts)
        alone = NearestMean.fit(*support)
        before, after = alone.probabilities(queries), alone.informed_by(queries)[1]
        gains.append((after.argmax(1) == truth).mean() - (before.argmax(1) == truth).mean())
    assert np.mean(gains) > 0.05


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    tiny_model(root / "model")
    for label, name in enumerate(NAMES):
        for i in range(label + 1):
            save(root / "support" / name / f"{i}.png", picture(label, i))
        for i in range(4):
            save(root / "query" / f"{label}-{i} <b>.png", picture(label, 9 + i))
    save(root / "query" / "mixed.png", picture(0) // 2 + picture(1) // 2)
    return root


def printed(root, capsys, *flags, query="query"):
    paths = {"backbone": "model", "support": "support", "query": query}
    predict.main(["", *(f"--{flag}={root / name}" for flag, name in paths.items()), *flags])
    return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))


def test_the_binary_and_the_call_agree(root, capsys):
    rows = printed(root, capsys, "--top_k=9")
    found = pretrained.classify(root / "support", root / "query", model=str(root / "model"))
    assert found.labels[:12] == [name for name in NAMES for _ in range(4)] and found.accuracy == 1
    assert [row["label"] for row in rows[:12:4]] == [NAMES[0], f"'{NAMES[1]}", NAMES[2]]
    assert [row["path"] for row in rows] == found.paths and len(rows[0]) == 7
    for row, (_, (label, probability)) in zip(rows, found.top(2), strict=True):
        assert (row["label_2"].lstrip("'"), row["probability_2"]) == (label, f"{probability:.4f}")
    (alone,) = printed(root, capsys, query="query/mixed.png")
    assert alone == {name: rows[-1][name] for name in ("path", "label", "probability")}


def test_images_in_memory_and_more_queries_than_inform(root, monkeypatch):
    monkeypatch.setattr(labelling, "_MOST_INFORMING", 5)
    support = {"b": [picture(1)], "a": Image.fromarray(picture(0))}
    queries = np.array([picture(int(i % 3 == 0), i) for i in range(12)], np.uint8)
    found = pretrained.classify(support, queries, transductive=True, model=str(root / "model"))
    assert "".join(found.labels) == "baa" * 4 and found.accuracy is None


def test_the_sheet_shows_the_least_certain_first_as_text(root, capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(contact_sheet, "_MOST_SHOWN", 5)
    shutil.make_archive(root / "query", "gztar", root / "query")
    sheet = tmp_path / "sheet.html"
    contact_sheet.ContactSheet(sheet).write()  # one of its own may be replaced
    rows = printed(root, capsys, f"--sheet={sheet}", "--transductive", query="query.tar.gz")
    page, stated = sheet.read_text("utf-8"), {row["path"]: row["probability"] for row in rows}
    shown = [html.unescape(path) for path in re.findall("<small>(.*?)</small>", page)]
    assert [stated[path] for path in shown] == sorted(stated.values())[:5]
    assert "<script>" not in page and "<b>" not in page and "&lt;script&gt;x" in page


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--sheet={}/mine.html", "is not a contact sheet"),
        ("--support={}/support/=SUM(A1)", "is not in a class's folder"),
        ("--query={}/mine.html", "mine.html is not an image"),
        ("--query={}/nothing", "does not exist"),
        ("--workdir={}", "--backbone is for a pretrained model"),
    ],
)
def test_faults_print_and_overwrite_nothing(root, capsys, flags, message):
    (root / "mine.html").write_text("mine")
    with pytest.raises((ValueError, OSError), match=message):
        printed(root, capsys, flags.format(root))
    assert not capsys.readouterr().out and (root / "mine.html").read_text() == "mine"
