"""The options of generation. Each is declared once, in `declarations.py`.

The command line's flags, `Generator`'s keywords, the keys of JSON Lines and the server's fields all follow from there.
"""
