"""What the verbs do, apart from how they are typed and shown: sweeping, judging, accepting and bisecting."""
