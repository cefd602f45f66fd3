"""`cotrain check`: everything that is wrong with a mixture, in one run."""
