"""From arrays to model inputs. Nothing here knows where the arrays were stored."""
