"""Functions from a model to a model. None of them moves weights."""
