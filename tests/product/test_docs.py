"""The manual's links lead somewhere, and it names what the source has."""

import re

import pytest

from benchmarks import pages
from paramserver import settings
from paramserver.launch import cli
from tests.harness import ROOT

PAGES = ["README.md", "CHANGELOG.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]


def prose(page, *, with_figures=True):
    text = (ROOT / page).read_text() if with_figures or page not in pages.PAGES else pages.render(page, {})
    return re.sub(r"(?ms)^```.*?^```", "", text)


def anchors(page):
    """As GitHub makes them. A generated heading goes when its case does, so nothing may link to one."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page, with_figures=False))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        yield ((ROOT / page).parent / path if path else ROOT / page).resolve(), anchor


@pytest.mark.parametrize("page", PAGES)
def test_every_link_and_anchor_resolves(page):
    for path, anchor in links(page):
        assert path.exists()
        assert not anchor or anchor in anchors(path.relative_to(ROOT.resolve()).as_posix()), path


def test_the_readme_links_to_every_page():
    assert {(ROOT / page).resolve() for page in PAGES[1:]} <= {path for path, _ in links("README.md")}


def test_the_options_page_has_every_option_and_command(capsys):
    with pytest.raises(SystemExit):
        cli._parser().parse_args(["--help"])
    commands = re.findall(r"(?m)^    (\w+)", capsys.readouterr().out)
    assert {"run", "pause", "demo"} <= set(commands)

    names = [f"paramserver {command}" for command in commands]
    for name, option in settings.OPTIONS.items():
        names += [settings.flag(name) if option["commands"] else name, *filter(None, [option["variable"]])]
    page = (ROOT / "docs/options.md").read_text()
    assert [name for name in names if not re.search(rf"{name}(?![\w-])", page)] == []


def test_the_map_of_the_source_names_files_that_exist():
    named = re.findall(r"`(\w+/[\w/]+\.py)`", prose("docs/contributing.md"))
    folders = (ROOT, ROOT / "paramserver", ROOT / "tests")
    assert [name for name in named if not any((folder / name).exists() for folder in folders)] == []
