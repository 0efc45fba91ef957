"""The checks. They compare the devices and the API's responses with a model, and raise AssertionError."""
