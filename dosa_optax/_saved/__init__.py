"""State that was made elsewhere: by another optimizer, or by an earlier release."""
