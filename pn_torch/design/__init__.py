"""Where to evaluate: the design criteria, and the acquisition functions over them."""
