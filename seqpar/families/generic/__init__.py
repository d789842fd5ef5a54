"""The family of every diffusers image or video pipeline that has no family of its own. It is called as it is."""
