"""What both the scripts and the tests measure with. The tests import the scripts, and never the reverse."""
