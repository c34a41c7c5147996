"""Which recipe a call uses, and the state of delayed scaling."""
