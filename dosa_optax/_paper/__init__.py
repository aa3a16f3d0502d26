"""The paper's sketches, blend, widths, one-step score and certificate."""
