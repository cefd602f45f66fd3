"""Video files with captions: loose or in tars, with a list or with a text file for each."""
