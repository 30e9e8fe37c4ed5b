"""The ways to an answer, one folder each."""
