"""The manual's examples run, its links lead somewhere, and it names everything public."""

import re
from pathlib import Path

import jax
import matplotlib
import matplotlib.pyplot as plt
import pytest

import tdjax

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES.remove(ROOT / "docs" / "index.md")  # The site's table of contents.


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda p: p.name)
def test_examples_run(page, tmp_path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    with jax.numpy_rank_promotion("allow"):  # JAX's default, which the other tests tighten.
        for code in examples(page):
            exec(compile(code, page.name, "exec"), namespace)
    plt.close("all")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+\.\w+|[^)#\s]+/)[)#]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if page.name not in PAGES[0].read_text()] == []


def test_every_public_name_is_in_the_manual():
    manual = "\n".join(page.read_text() for page in PAGES)
    members = [getattr(tdjax, name) for name in tdjax.__all__]
    names = [name for owner in (tdjax, *members) for name in getattr(owner, "__all__", ())]
    assert len(names) > 80
    assert [name for name in names if not re.search(rf"\b{name}\b", manual)] == []
