"""LoRAs: which ones each denoiser gets, how their files are read, and how they run without being merged."""
