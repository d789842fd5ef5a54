"""Find, check, load and place the weights of a model in diffusers' format. This package knows no family of models."""
