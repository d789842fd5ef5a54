"""The jobs that the server has accepted: their queue, their files on disk, and their metrics."""
