"""The work behind the commands. These return their results; the command line prints them."""
