"""Wire formats: MAD layouts, enumerations, link rates, and their text representations."""
