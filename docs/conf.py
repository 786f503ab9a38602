"""Sphinx's settings. The site's root is the repository's, so that links work in both."""

import spirula

project, root_doc = "Spirula", "README"
include_patterns = ["README.md", "CHANGELOG.md", "benchmarks/README.md", "docs/**"]
exclude_patterns = [".*", "build", "runs"]  # so that they are not searched
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_title, html_show_copyright = "furo", project, False
smartquotes = False  # they would turn the dashes of a flag into one
myst_heading_anchors = 4  # the same anchors as on GitHub

default_role = "py:obj"  # a name in backticks links to its entry, if it has one
autodoc_default_options = {"members": True, "show-inheritance": True}
autodoc_inherit_docstrings, autodoc_member_order = False, "bysource"
autodoc_preserve_defaults, autodoc_typehints = True, "none"
napoleon_use_ivar = True

SIDEBAR = {
    "Walk-throughs": "walkthroughs/rig walkthroughs/amplifier walkthroughs/own-model",
    "Tasks": "signal classify text few-shot policy training estimators",
    "Library": "layers rtf streaming export gpu",
    "Data": "files images outputs limits",
    "Reference": "reference reference/*",
    "Project": "results ../benchmarks/README papers architecture ../CHANGELOG",
}


def add_sidebar(app, page, source):
    """Sphinx reads the sidebar from the first page, where a Markdown reader would see it too."""
    if page == root_doc:
        for caption, names in SIDEBAR.items():
            entries = "".join(f"docs/{name}\n" for name in names.split())
            source[0] += (
                f"\n```{{toctree}}\n:hidden:\n:glob:\n:caption: {caption}\n\n{entries}```\n"
            )


def skip_repeats(app, kind, name, thing, skip, options):
    """A name that `spirula` itself exports is described once, on that package's page."""
    if kind == "module" and name in spirula.__all__:
        return app.env.current_document.autodoc_module != "spirula"
    return None


def setup(app):
    app.connect("source-read", add_sidebar)
    app.connect("autodoc-skip-member", skip_repeats)
