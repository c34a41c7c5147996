"""What Sphinx needs in order to build a site from pages that were written for a repository."""

from __future__ import annotations

import contextlib
import io
import os
import re
import shutil
from pathlib import Path
from typing import Any
from unittest import mock

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective

from transformer_fp8 import _cli


class CommandHelp(SphinxDirective):
    """Shows what `transformer-fp8 COMMAND --help` prints."""

    required_arguments = 1

    def run(self) -> list[nodes.Node]:
        with (
            mock.patch.dict(os.environ, COLUMNS="100"),
            contextlib.redirect_stdout(io.StringIO()) as output,
            contextlib.suppress(SystemExit),
        ):
            _cli.main([*self.arguments, "--help"])
        if not (text := output.getvalue().strip()):
            raise self.error(f"transformer-fp8 has no command {self.arguments[0]!r}")
        return [nodes.literal_block(text, text, language="text")]


def add_navigation(app: Sphinx, page: str, source: list[str]) -> None:
    """Sphinx takes the sidebar from directives on the home page, which would clutter the README."""
    if page != app.config.root_doc:
        return
    for caption, names in app.config.navigation.items():
        pages = "\n".join(f"docs/{name}" for name in names)
        source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{pages}\n```\n"


def unlink_folders(app: Sphinx, document: nodes.document) -> None:
    """A link to a source file becomes a download. A folder has no such form, so it stays text."""
    here = Path(document["source"]).parent
    for link in list(document.findall(addnodes.pending_xref)):
        target = link["reftarget"]
        if link["reftype"] == "myst" and link["refdomain"] is None and (here / target).is_dir():
            link.replace_self(link.children)


def link_pages(
    app: Sphinx, kind: str, name: str, item: Any, options: Any, lines: list[str]
) -> None:
    """Makes a checked link of each page that a docstring names, such as docs/memory.md."""
    lines[:] = [re.sub(r"`?\b(docs/[\w-]+)\.md\b`?", r":doc:`/\1`", line) for line in lines]


def hide_private_parameters(app: Sphinx, document: nodes.document) -> None:
    """The layers pass each other keywords that start with an underscore."""
    for parameter in list(document.findall(addnodes.desc_parameter)):
        if parameter.astext().startswith("_"):
            parameter.parent.remove(parameter)


def copy_home_page(app: Sphinx, error: Exception | None) -> None:
    """Web servers look for index.html."""
    if error is None and app.builder.name == "html":
        shutil.copyfile(app.outdir / f"{app.config.root_doc}.html", app.outdir / "index.html")


def setup(app: Sphinx) -> None:
    app.add_config_value("navigation", {}, "env")
    app.add_directive("command-help", CommandHelp)
    app.connect("source-read", add_navigation)
    app.connect("doctree-read", unlink_folders)
    app.connect("doctree-read", hide_private_parameters)
    app.connect("autodoc-process-docstring", link_pages)
    app.connect("build-finished", copy_home_page)
