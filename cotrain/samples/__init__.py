"""A sample as plain data with no pixels, and the collator. Every random draw of a sample is made here."""
