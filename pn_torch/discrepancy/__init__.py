"""Model discrepancy: how wrong a fit may be, from its residuals, its tails and its gaps."""
