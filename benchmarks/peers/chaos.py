"""OpenTURNS' sparse polynomial chaos, from a simulator's values."""


def describe(law):
    """A frozen SciPy distribution as the peer takes it."""
    names = [*(law.dist.shapes or "").replace(",", " ").split(), "loc", "scale"]
    given = {"loc": 0, "scale": 1} | dict(zip(names, law.args)) | law.kwds
    *shapes, loc, scale = (float(given[name]) for name in names)
    return {"name": law.dist.name, "shapes": shapes, "loc": loc, "scale": scale}


def chaos(peer, simulator, X):
    """The answer of ``Peer("openturns")`` from the simulator's values at the nodes ``X``."""
    return peer("chaos", X=X, y=simulator(X), inputs=[describe(law) for law in simulator.inputs])
