"""Wan's recipes are in `seqpar.families.wan.recipes`."""

from ...families.wan.recipes import NEGATIVE_PROMPT, RECIPES, Recipe, recipe_for

__all__ = ["NEGATIVE_PROMPT", "RECIPES", "Recipe", "recipe_for"]
