"""One module for each SA attribute."""
