"""Gaussian processes as mathematics: solvers, processes and means, without BoTorch."""
