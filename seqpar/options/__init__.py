"""The options of generation, each declared once."""
