"""What a budget will buy, and what a running optimizer has decided."""
