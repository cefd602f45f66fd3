"""From an instruction to token ids."""
