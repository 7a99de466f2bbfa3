"""Sphinx's settings for `make docs`. The pages stay plain Markdown that reads well unbuilt."""

from importlib import metadata

project = "tileattn"
release = metadata.version(project)

# The source folder is the repository's root, because the pages link to its files.
root_doc = "docs/index"
include_patterns = ["*.md", "docs/*.md", "docs/*.rst"]
exclude_patterns = [".*", "build"]

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 4

autodoc_default_options = {"members": True}
autodoc_typehints = "none"

html_theme = "furo"
