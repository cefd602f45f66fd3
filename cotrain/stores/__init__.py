"""Stores of what frozen encoders make of a recipe's prompts and windows, and whether they still fit it."""
