"""Sphinx's settings for `make docs`.

The source folder is the repository's root, so the Markdown pages keep the relative links that they
have there. README.md is the home page.
"""

import sys
from pathlib import Path

import transformer_fp8
import transformer_fp8.hf  # the reference needs these two, which the package does not import
import transformer_fp8.utils

sys.path.insert(0, str(Path(__file__).parent))

project = "transformer_fp8"
release = transformer_fp8.__version__
extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "sphinx_copybutton",
    "hooks",
]

# The sidebar. The build fails if a page under docs/ is not here, or if one that is here is missing.
navigation = {
    "Start here": ["tutorial", "settings", "estimate", "migrating"],
    "Training": [
        "hugging-face",
        "trl",
        "memory",
        "distributed",
        "experts",
        "attention",
        "checkpoints",
    ],
    "Serving": ["frozen-weights", "opening", "export"],
    "Accuracy": ["recipes", "accuracy", "convergence"],
    "Reference": ["api", "performance", "glossary"],
    "Internals": ["architecture", "extending", "contributing"],
}

root_doc = "README"
include_patterns = ["README.md", "docs", "docs/*.md"]
myst_heading_anchors = 6  # the same anchors as GitHub's, so links to them can be checked
highlight_language = "text"

default_role = "literal"  # `name` in a docstring is code, as in Markdown
add_module_names = False
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_typehints = "none"  # they would name private aliases, and each line says what it takes
autodoc_inherit_docstrings = False
napoleon_numpy_docstring = False
napoleon_use_ivar = True
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = project
html_static_path = ["static"]
html_css_files = ["site.css"]
html_copy_source = False
html_show_copyright = False
html_show_search_summary = False  # a browser cannot fetch summaries from a folder on disk
html_use_index = False
