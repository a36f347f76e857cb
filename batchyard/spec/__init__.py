"""The typed spec, and the errors that users see."""
