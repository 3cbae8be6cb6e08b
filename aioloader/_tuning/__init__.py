"""How wide and how far ahead a pass runs, decided from measurements."""
