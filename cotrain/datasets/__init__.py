"""Reading datasets where they lie. Every quirk of real files is dealt with here, and nothing after knows of it."""
