"""The Wan family: its defaults, its key names, its sizes, and how its prompts are encoded."""
