"""What is read off a finished schedule: its checks, its text, its counts and its estimates."""
