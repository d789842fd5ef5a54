"""What is particular to the Wan family."""
