"""Factorisations of covariance matrices."""
