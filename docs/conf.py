"""Build the site with: sphinx-build docs build/site"""

import shutil
from pathlib import Path

project = "pn_torch"
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_title = project
html_show_copyright = False
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
nb_execution_mode = "off"
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
napoleon_use_ivar = True

# Sphinx reads only what is under docs/.
DOCS = Path(__file__).parent
shutil.copytree(DOCS.parent / "tutorials", DOCS / "generated", dirs_exist_ok=True)
