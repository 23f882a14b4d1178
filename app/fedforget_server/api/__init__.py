"""The HTTP routes. They are thin: the rules live in the layers below."""
