"""COMET, CometKiwi and xCOMET, computed by Unbabel's package in a separate Python environment."""
