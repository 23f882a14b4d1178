"""The web console. Its pages call the API's own route functions, under the same access rules."""
