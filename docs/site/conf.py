"""Sphinx's settings. `make docs` builds the site in build/docs/, and writes nothing here."""

import sys
from pathlib import Path

from widefed import __version__

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(Path(__file__).parent))

project = "widefed"
version = release = __version__
extensions = [
    "myst_nb",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.napoleon",
    "sphinx_copybutton",
    "sphinx_gallery.gen_gallery",
    "site_pages",
    "site_reference",
    "site_typesetting",
]
# sphinx-gallery also writes each example as a notebook, to be downloaded.
exclude_patterns = ["gallery/*.ipynb", "examples"]
templates_path = [str(Path(__file__).parent / "templates")]
smartquotes_action = "D"  # Dashes only, since a quoted value must stay fit to paste.

# In a docstring, `name` is a link if the reference has that name, and otherwise code. Other libraries' types
# are not linked, because that needs the network. A name that starts with "widefed." must exist.
default_role = "py:obj"
nitpicky = True
nitpick_ignore_regex = [("py:(class|data)", ".*"), ("py:obj", r"(?!widefed\.[\w.]+$)[\s\S]*")]

myst_heading_anchors = 4
myst_enable_extensions = ["dollarmath"]

autodoc_default_options = {
    "members": True,
    "special-members": "__call__",
    "exclude-members": "during_step, gains, members, of, shown_metrics",  # Only widefed calls these.
}
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
add_module_names = False
maximum_signature_line_length = 80
napoleon_attr_annotations = False
napoleon_use_ivar = True
python_display_short_literal_types = True
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"

nb_execution_mode = "cache"
nb_execution_cache_path = str(ROOT / "build" / "docs" / "notebook-cache")
nb_execution_in_temp = True
nb_execution_raise_on_error = True
nb_execution_show_tb = True
nb_execution_timeout = 1200
nb_merge_streams = True

sphinx_gallery_conf = {
    "examples_dirs": str(ROOT / "examples" / "gallery"),
    "gallery_dirs": "gallery",
    "filename_pattern": r"\.py",
    "within_subsection_order": "FileNameSortKey",
    "image_srcset": ["2x"],
    "capture_repr": (),
    "download_all_examples": False,
    "min_reported_time": float("inf"),
    "write_computation_times": False,
    "remove_config_comments": True,
    "show_signature": False,
}

html_theme = "furo"
html_title = f"widefed {release}"
html_static_path = ["static"]
html_css_files = ["site.css"]
html_math_renderer = "mathml"
html_copy_source = False
html_show_copyright = False
html_show_search_summary = False  # Excerpts need a server.
html_theme_options = {"top_of_page_buttons": []}
copybutton_exclude = ".linenos, .gp, .go"
