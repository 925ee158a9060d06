"""What the language's values and operators mean."""
