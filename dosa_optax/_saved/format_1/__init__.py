"""Reading the state of format 1. Nothing here may change what it decodes."""
