"""Video and sound: what a pipeline makes, and the reading and writing of files through PyAV."""
