"""`seqpar plan`: what a Wan job costs on each mesh, by arithmetic alone."""
