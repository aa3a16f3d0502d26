"""How `lcb_select` decides: its candidates, their scores, and one round of promotion."""
