"""Results on disk. ``docs/formats.md`` has the format.

A ``file`` holds a result's ``recipe``, the ``parts`` that it names, and the records of its fits.
``results`` writes those, and follows the recipe again with the records in place of the searches.
"""

from pn_torch.saving.recipe import Recipe
from pn_torch.saving.results import estimated, load, made, of_tables

__all__ = ["Recipe", "estimated", "load", "made", "of_tables"]
