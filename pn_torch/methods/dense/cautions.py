import torch


def cautions(fit, quadratures, residuals):
    return (), torch.zeros(fit.Y.shape[-1], dtype=torch.bool)
