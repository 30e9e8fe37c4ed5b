"""A distribution that is known by draws, as from Markov chains."""

from pn_torch.measures.draws.measure import Draws, draws_in

__all__ = ["Draws", "draws_in"]
