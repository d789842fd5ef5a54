"""Wan's VAE, split over ranks and into bands of rows."""
