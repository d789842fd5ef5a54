"""What generation does about the GPUs at hand: it tries them first, and chooses the fast paths that suit them."""
