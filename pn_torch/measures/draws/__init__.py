"""A distribution that is known by draws, as from Markov chains."""

from pn_torch.measures.draws.measure import Draws, cautions_of, draws_in, widening_of

__all__ = ["Draws", "cautions_of", "draws_in", "widening_of"]
