"""The paper's one-step score, its certificate, and its other uses of the lower bound."""
