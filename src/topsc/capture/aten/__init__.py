"""What each of ATen's ops is in the language."""
