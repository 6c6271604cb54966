"""The manual's links lead somewhere, and its commands and flags exist."""

import re

import click
import pytest

from kvstore.cli import main
from manual import PAGES, ROOT

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@each_page
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        assert (target := page.parent / path if path else page).exists()
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@each_page
def test_commands(page):
    text, context = page.read_text(), click.Context(main)
    targets = re.search(r"\.PHONY:(.*?)\n\n", (ROOT / "Makefile").read_text(), re.DOTALL)[1]
    for target in re.findall(r"(?:^|`)make ([a-z-]+)", text, re.MULTILINE):
        assert target in targets.split() or f"\n{target}:" in (ROOT / "Makefile").read_text()
    for name, rest in re.findall(r"(?:^|`|\$ )kvstore ([a-z-]+)([^`#\n]*)", text, re.MULTILINE):
        if (command := main.get_command(context, name)) and not rest.startswith(" users"):
            subcommands = getattr(command, "commands", {})
            command = subcommands.get(rest.strip().partition(" ")[0], command)
            flags = {flag for each in command.params for flag in each.opts + each.secondary_opts}
            assert set(re.findall(r"--[\w-]+", rest)) <= flags, name
    for name in re.findall(r"`kvstore ([a-z-]+)", text):
        assert main.get_command(context, name), name
