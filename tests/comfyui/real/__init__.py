"""What the tests need around a real checkout of ComfyUI. These files run in its Python, and not in the tests' own."""
