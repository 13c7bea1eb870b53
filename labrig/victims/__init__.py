"""The models under test, their labels, and the defences that may precede them."""
