"""One round: who takes part, what they start from and send, and what is kept for the next."""
